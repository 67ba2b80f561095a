"""The vision projectors that lie beside a GGUF model."""

import re
from collections.abc import Callable

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.purposes import Purpose, purpose_of
from qtool.checkpoints.reading.source import Reading, open_weights
from qtool.errors import Finding, QtoolError, listing
from qtool.storage.location import Location


def projector_of(model: Checkpoint) -> tuple[Checkpoint | None, list[Finding]]:
    """The projector with which qtool's rules pair a GGUF model, and what stood in the way."""
    from qtool.models import identify_tower  # which loads every architecture

    keys = model.files[0].keys
    if not identify_tower.variants_with_towers(keys):
        return None, []
    earlier = len(model.findings)
    projector = open_projector(
        model, lambda each: bool(identify_tower.fitting_variants(keys, each.files[0].keys))
    )
    findings = model.findings[earlier:]
    del model.findings[earlier:]
    return projector, findings


def open_projector(model: Checkpoint, fits: Callable[[Checkpoint], bool]) -> Checkpoint | None:
    """The projector of a GGUF model, by the headers of the `mmproj*.gguf` files beside it.

    It is `mmproj-NAME.gguf` if that `fits`, and else the only one that does. Its files join the
    model's, to be guarded and closed with them. What stood in the way joins the model's findings.
    """
    try:
        paths = projector_paths(model)
    except (QtoolError, OSError) as error:  # One may be allowed to read a file, but not to list.
        message = f"no projector is looked for, as the model's folder cannot be listed: {error}"
        model.findings.append(Finding("projector", "warning", message))
        return None
    stem = re.sub(r"(?i)(-\d{5}-of-\d{5})?\.gguf$", "", model.files[0].file.path.name)
    own = [path for path in paths if path.name.lower() == f"mmproj-{stem.lower()}.gguf"]
    fitting = _fitting(model, own, fits) or _fitting(
        model, [p for p in paths if p not in own], fits
    )
    if len(fitting) == 1:
        model.opened += fitting[0].opened
        return fitting[0]
    for candidate in fitting:
        candidate.close()
    if fitting:
        names = listing(candidate.files[0].file.path.name for candidate in fitting)
        message = f"several projectors fit, so none is read: {names}; name one mmproj-{stem}.gguf"
        model.findings.append(Finding("projector", "warning", message))
    return None


def projector_paths(model: Checkpoint) -> list[Location]:
    """The files beside a GGUF model that are named as projectors are. None is opened."""
    if model.container != "gguf" or purpose_of(model.files[0]) is not Purpose.WEIGHTS:
        return []
    file = model.files[0].file
    if file.label != str(file.path):  # a copy of a pipe, which lies beside nothing
        return []
    named = (p for p in file.path.parent.iterdir() if re.fullmatch(r"(?i)mmproj.*\.gguf", p.name))
    return sorted((path for path in named if path != file.path), key=str)


def _fitting(
    model: Checkpoint, paths: list[Location], fits: Callable[[Checkpoint], bool]
) -> list[Checkpoint]:
    fitting = []
    for path in paths:
        try:
            candidate = open_weights(path, str(path), Reading())
        except QtoolError as error:
            if error.code == "io":
                raise
            model.findings.append(Finding("projector", "warning", f"{error}; it is ignored"))
            continue
        if purpose_of(candidate.files[0]) is Purpose.PROJECTOR and fits(candidate):
            fitting.append(candidate)
        else:
            candidate.close()
    return fitting
