"""Builds the optional C extension. Everything else is in pyproject.toml."""

import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup

# A fused multiply-add or fast math would change the bytes that the kernels write.
FLAGS = ["-std=c11", "-O3", "-g0", "-ffp-contract=off", "-fno-fast-math", "-fvisibility=hidden"]

# Free-threaded Python has no stable ABI: there the extension fails to build, and NumPy serves.
WHEEL = {} if sysconfig.get_config_var("Py_GIL_DISABLED") else {"py_limited_api": "cp311"}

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
    options={"bdist_wheel": WHEEL},
)
