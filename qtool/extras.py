"""The packages that only some work needs."""

import importlib
from types import ModuleType

from qtool.errors import QtoolError


def optional_package(name: str, extra: str = "", purpose: str = "reading this file") -> ModuleType:
    """Import a package of an extra, by default of its own name, or say how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        anywhere = "" if extra else f", or anywhere: pip install {name}"
        raise QtoolError(
            "missing_package",
            f"{purpose} needs the extra qtool[{extra or name}] ({error}); in qtool's source folder "
            f"run: pip install '.[{extra or name}]'{anywhere}",
        ) from None
