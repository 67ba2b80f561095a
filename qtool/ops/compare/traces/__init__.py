"""What `compare` does differently when a side is a trace."""

from qtool.ops.compare.traces.flow import Flow
from qtool.ops.compare.traces.matching import matched

__all__ = ["Flow", "matched"]
