"""The packages that only some containers need."""

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType

from qtool.errors import QtoolError


def optional_package(name: str, part: str = "") -> ModuleType:
    """Import the package of the extra `name`, or one module of it, or say how to install it."""
    try:
        return _alone(name, part) if part else importlib.import_module(name)
    except ImportError as error:
        raise QtoolError(
            "missing_package",
            f"reading this file needs the extra qtool[{name}] ({error}); in qtool's source folder "
            f"run: pip install '.[{name}]', or anywhere: pip install {name}",
        ) from None


def _alone(name: str, part: str) -> ModuleType:
    """A module that needs nothing else of its package, without the cost of importing the rest."""
    package = None if name in sys.modules else importlib.util.find_spec(name)
    folders = package.submodule_search_locations if package else None
    spec = importlib.machinery.PathFinder.find_spec(f"{name}.{part}", folders or [])
    if spec is None or spec.loader is None:
        importlib.import_module(name)
        return importlib.import_module(f"{name}.{part}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
