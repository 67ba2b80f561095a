"""What `compare` does differently when a side is a trace."""

from qtool.comparison.traces.flow import follow
from qtool.comparison.traces.matching import matched, traces_of

__all__ = ["follow", "matched", "traces_of"]
