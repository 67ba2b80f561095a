"""The packages that only some containers need."""

import importlib
from types import ModuleType

from qtool.errors import QtoolError


def optional_package(name: str) -> ModuleType:
    """Import the package of the extra `name`, or say how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise QtoolError(
            "missing_package",
            f"reading this file needs the extra qtool[{name}] ({error}); in qtool's source folder "
            f"run: pip install '.[{name}]', or anywhere: pip install {name}",
        ) from None
