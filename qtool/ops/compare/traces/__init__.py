"""What `compare` does differently when a side is a trace."""

from qtool.ops.compare.traces.flow import follow
from qtool.ops.compare.traces.matching import matched, traces_of

__all__ = ["follow", "matched", "traces_of"]
