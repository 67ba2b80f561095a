"""Compiling the C kernels with Zig's C compiler, which pip can install, for any platform."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

#: For each wheel's platform tag, Zig's name for the target, with the oldest system that it allows.
TARGETS = {
    "manylinux_2_17_x86_64": "x86_64-linux-gnu.2.17",
    "manylinux_2_17_aarch64": "aarch64-linux-gnu.2.17",
    "win_amd64": "x86_64-windows-gnu",
    "win_arm64": "aarch64-windows-gnu",
    "macosx_11_0_x86_64": "x86_64-macos.11.0",
    "macosx_11_0_arm64": "aarch64-macos.11.0",
}

#: All that the headers of Python's stable ABI need to know of a 64-bit platform.
_PYCONFIG = """
#define HAVE_SSIZE_T 1
#define HAVE_SYS_TYPES_H 1
#define HAVE_WCHAR_H 1
#define SIZEOF_INT 4
#define SIZEOF_LONG __SIZEOF_LONG__
#define SIZEOF_LONG_LONG 8
#define SIZEOF_SIZE_T 8
#define SIZEOF_VOID_P 8
#define SIZEOF_WCHAR_T __SIZEOF_WCHAR_T__
#ifdef _WIN32
#define MS_WINDOWS 1
#define HAVE_DECLSPEC_DLL 1
#define Py_ENABLE_SHARED 1
#endif
#include <sys/types.h>
"""


def compile_extension(
    sources: list[str], flags: list[str], platform: str, output: Path, scratch: Path
) -> None:
    """Compile and link for the platform with this tag, which may be another than this one."""
    target = TARGETS[platform]
    scratch.mkdir(parents=True, exist_ok=True)
    output.parent.mkdir(parents=True, exist_ok=True)
    is_native = platform == sysconfig.get_platform().replace("-", "_")
    headers = Path(sysconfig.get_path("include")) if is_native else _portable_headers(scratch)
    compiler = ["cc", "-target", target, "-mcpu=baseline", *flags, f"-I{headers}"]
    linking = ["-shared", "-s"]
    if "macos" in target:
        linking += ["-undefined", "dynamic_lookup"]
    elif "windows" in target and is_native:
        linking += [str(Path(sys.base_prefix, "libs", "python3.lib"))]
    elif "windows" in target:
        linking += [str(_import_library(compiler, sources, target, scratch))]
    # Zig leaves other files beside its output, which do not belong in a wheel.
    _zig(*compiler, *sources, *linking, "-o", str(scratch / output.name))
    shutil.copy(scratch / output.name, output)


def _portable_headers(scratch: Path) -> Path:
    """This Python's headers, without what they say of the platform that it was built for."""
    headers = shutil.copytree(
        sysconfig.get_path("include"), scratch / "include", dirs_exist_ok=True
    )
    (headers / "pyconfig.h").write_text(_PYCONFIG)
    return headers


def _import_library(compiler: list[str], sources: list[str], target: str, scratch: Path) -> Path:
    """Windows wants to know when linking which names come from python3.dll."""
    binding = next(source for source in sources if source.endswith("module.c"))
    names = set(re.findall(r"\b_?Py(?!Init)\w+", _zig(*compiler, "-E", binding)))
    listing, library = scratch / "python3.def", scratch / "python3.lib"
    listing.write_text("\n".join(["LIBRARY python3.dll", "EXPORTS", *sorted(names), ""]))
    machine = "arm64" if target.startswith("aarch64") else "i386:x86-64"
    _zig("dlltool", "-m", machine, "-d", str(listing), "-l", str(library))
    return library


def _zig(*arguments: str) -> str:
    command = [sys.executable, "-m", "ziglang", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
