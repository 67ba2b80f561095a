"""What `compare` does differently when a side is a trace."""

from qtool.compare.traces.flow import follow
from qtool.compare.traces.matching import matched, traces_of

__all__ = ["follow", "matched", "traces_of"]
