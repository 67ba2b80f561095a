"""What the tests that compile the kernels themselves have in common."""

import ast
import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "qtool" / "kernels" / "csrc"


def build_flags():
    """The flags that an installation compiles with."""
    return ast.literal_eval(
        re.search(r"FLAGS = (\[.*?\])", (ROOT / "setup.py").read_text(), re.S)[1]
    )


def require(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")
