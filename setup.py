"""Builds the optional C extension. Everything else is in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, setup

# A fused multiply-add or fast math would change the bytes that the kernels write.
FLAGS = ["-std=c11", "-O3", "-g0", "-ffp-contract=off", "-fno-fast-math", "-fvisibility=hidden"]

setup(
    ext_modules=[
        Extension(
            "qtool.kernels._native",
            sources=sorted(glob("qtool/kernels/csrc/*.c")),
            depends=sorted(glob("qtool/kernels/csrc/*.h")),
            extra_compile_args=FLAGS,
            libraries=[] if sys.platform == "win32" else ["m"],
            py_limited_api=True,
            optional=True,
        )
    ],
    exclude_package_data={"": ["*.c", "*.h"]},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
