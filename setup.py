"""Builds the optional C extension. Everything else is in pyproject.toml."""

import os
import subprocess
import sys
import sysconfig
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

sys.path.insert(0, str(Path(__file__).parent))  # which a build's front end does not do
from building import zig

# A fused multiply-add or fast math would change the bytes that the kernels write.
FLAGS = ["-std=c11", "-O3", "-g0", "-ffp-contract=off", "-fno-fast-math", "-fvisibility=hidden"]

#: `python -m building.wheels` sets this to the tag of the platform to build for.
WHEEL_PLATFORM = os.environ.get("QTOOL_WHEEL_PLATFORM")
PLATFORM = WHEEL_PLATFORM or sysconfig.get_platform().replace("-", "_")


class BuildWithZig(build_ext):
    """For another platform, and for Windows, where MSVC is often absent and lacks GCC's vectors."""

    def get_ext_filename(self, name: str) -> str:
        suffix = ".pyd" if PLATFORM.startswith("win") else ".abi3.so"
        return os.path.join(*name.split(".")) + suffix

    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name))
        try:
            zig.compile_extension(extension.sources, FLAGS, PLATFORM, output, Path(self.build_temp))
        except subprocess.CalledProcessError as error:
            raise CompileError(str(error)) from error


# Free-threaded Python has no stable ABI: there the extension fails to build, and NumPy serves.
wheel = {} if sysconfig.get_config_var("Py_GIL_DISABLED") else {"py_limited_api": "cp311"}
if WHEEL_PLATFORM:
    wheel["plat_name"] = WHEEL_PLATFORM

setup(
    ext_modules=[
        Extension(
            "qtool.kernels._native",
            sources=sorted(glob("qtool/kernels/csrc/*.c")),
            depends=sorted(glob("qtool/kernels/csrc/*.h")),
            extra_compile_args=FLAGS,
            libraries=[] if sys.platform == "win32" else ["m"],
            py_limited_api=True,
            optional=not WHEEL_PLATFORM,
        )
    ],
    cmdclass={"build_ext": BuildWithZig} if PLATFORM in zig.TARGETS else {},
    options={"bdist_wheel": wheel},
)
