"""Builds a wheel for each platform into dist/: python -m building.wheels [PLATFORM ...]

It runs on any one of them, and needs only `pip install build ziglang setuptools`.
"""

import argparse
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from building.zig import TARGETS

ROOT = Path(__file__).parent.parent


def build_wheel(sdist: Path, platform: str, output: Path) -> None:
    """Each is built from a fresh copy of the source, so that it gets nothing of another's."""
    with tempfile.TemporaryDirectory() as folder, tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
        (source,) = Path(folder).iterdir()
        _build("--wheel", source, output, QTOOL_WHEEL_PLATFORM=platform)


def _build(kind: str, source: Path, output: Path, **environment: str) -> None:
    command = [sys.executable, "-m", "build", "--no-isolation", kind, "--outdir", output, source]
    subprocess.run(command, check=True, env=os.environ | environment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platforms", nargs="*", metavar="PLATFORM", help=", ".join(TARGETS))
    parser.add_argument("--output", type=Path, default=ROOT / "dist")
    arguments = parser.parse_args()
    if unknown := set(arguments.platforms) - TARGETS.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(TARGETS)}")
    with tempfile.TemporaryDirectory() as folder:
        _build("--sdist", ROOT, Path(folder))
        (sdist,) = Path(folder).iterdir()
        for platform in arguments.platforms or TARGETS:
            build_wheel(sdist, platform, arguments.output.resolve())


if __name__ == "__main__":
    main()
