"""One function for each command. Keywords are the flags; results are what `--json` prints."""

from qtool.commands.calibrate import calibrate
from qtool.commands.check import check
from qtool.commands.compare import compare
from qtool.commands.convert import convert
from qtool.commands.dequantize import dequantize
from qtool.commands.elementwise import elementwise
from qtool.commands.evaluate import evaluate
from qtool.commands.inspect import inspect
from qtool.commands.quantize import quantize
from qtool.commands.show import show
from qtool.commands.trace import trace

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
