"""`compare`: how far B is from the reference A, whether that is acceptable, and why not."""

from qtool.ops.compare.command import compare

__all__ = ["compare"]
