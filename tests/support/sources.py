"""Opening a source's tensors, below the commands."""

from qtool.checkpoints.reading.source import Reading, open_weights, split_source
from qtool.storage.location import shown
from qtool.storage.opening import locate


def open_source(source):
    given, name = split_source(source)
    return open_weights(locate(given), shown(given), Reading(), name)
