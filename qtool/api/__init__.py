"""The Python interface for tensors in memory."""

from qtool.api.arithmetic import dequantize, elementwise, quantize
from qtool.api.checkpoints import compare, load, save
from qtool.api.qtensor import QTensor

__all__ = ["QTensor", "compare", "dequantize", "elementwise", "load", "quantize", "save"]
