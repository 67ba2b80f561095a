"""Checking vision towers, in a folder or in the projector beside a GGUF model."""

from collections.abc import Iterator

from qtool.description.reading import Description, FolderDescription
from qtool.errors import Finding
from qtool.models.audit import audit_projector, audit_tower, by_standard_name


def tower_faults(description: Description) -> Iterator[Finding]:
    """The language model is whole without its tower, but a part of a tower is a fault."""
    if isinstance(description, FolderDescription):
        yield from _folder_faults(description)
        return
    yield from description.projector_findings
    file = description.projector or description
    if reading := file.projector_reading:
        place = f"{file.label}: " if description.projector else ""
        faults = reading.header.load_errors or (
            audit_projector(reading.tower, file.tensors).findings()
        )
        yield from (fault._replace(message=place + fault.message) for fault in faults)


def _folder_faults(folder: FolderDescription) -> Iterator[Finding]:
    if not folder.model or not folder.declared_tower:
        return
    if not folder.tower:
        yield Finding("vision", "note", "config.json declares a vision tower, which is not stored")
        return
    audit = audit_tower(folder.tower, by_standard_name(folder.model, folder.tensors))
    left_over, audit.left_over = audit.left_over, []
    yield from audit.findings()
    audit.absent, audit.misshapen, audit.left_over = [], [], left_over
    yield from (finding._replace(severity="warning") for finding in audit.findings())
