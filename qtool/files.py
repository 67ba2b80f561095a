"""One function for each command. Keywords are the flags; results are what `--json` prints."""

from qtool.ops.calibrate import calibrate
from qtool.ops.check import check
from qtool.ops.compare import compare
from qtool.ops.convert import convert
from qtool.ops.dequantize import dequantize
from qtool.ops.elementwise import elementwise
from qtool.ops.evaluate import evaluate
from qtool.ops.inspect import inspect
from qtool.ops.quantize import quantize
from qtool.ops.show import show
from qtool.ops.trace import trace

__all__ = [
    "calibrate",
    "check",
    "compare",
    "convert",
    "dequantize",
    "elementwise",
    "evaluate",
    "inspect",
    "quantize",
    "show",
    "trace",
]
