"""One module for each family of models. Their `CASES` and `RELEASES` are gathered here."""

import importlib
import pkgutil

_FAMILIES = [
    importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
]
CASES = [case for family in _FAMILIES for case in family.CASES]
RELEASES = [release for family in _FAMILIES for release in getattr(family, "RELEASES", ())]
