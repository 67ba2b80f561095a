"""The HTML report of a comparison: one file that needs no network."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qtool.arrays import Array
from qtool.checkpoints.reading.source import PathName
from qtool.errors import QtoolError, counted
from qtool.models.kinds import kind_of, layer_of
from qtool.ops.report.error_map import ErrorMap
from qtool.ops.report.overview import overview, severity
from qtool.ops.result import SQNR_LIMIT, Record, Result
from qtool.ops.run import Run
from qtool.storage.atomic import refuse_sources, replacing, require_room
from qtool.version import VERSION

_WORST = 6
_METRICS = ("sqnr_db", "max_abs_error", "mean_abs_error", "rmse", "cosine")


def check_destination(run: Run, destination: PathName) -> None:
    """Refuse, before the work is done, a place where the report cannot go."""
    path = Path(destination)
    refuse_sources(path, run.files)
    text = os.fspath(destination)
    if text == "-" or text.endswith(("/", os.sep)) or (path.exists() and not path.is_file()):
        raise QtoolError("usage", "--html needs the name of a file, such as report.html", text)
    require_room(path, 0)


def write_report(
    run: Run,
    destination: PathName,
    result: Result,
    pairs: Mapping[str, tuple[Array, Array]],
    labels: tuple[str, str],
) -> None:
    """`pairs` has A and B for the entries that could be compared. The worst are read again."""
    import jinja2

    check_destination(run, destination)
    ranked = sorted(result.tensors, key=severity)
    differing = (e for e in ranked if e.name in pairs and (e.max_abs_error or not e.ok))
    worst = [entry for entry in differing if pairs[entry.name][0].size][:_WORST]
    maps = [ErrorMap(*pairs[entry.name], entry.max_abs_error or 0.0) for entry in worst]
    run.execute((task for each in maps for task in each.tasks()), sum(m.nbytes for m in maps))

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=_number, decibels=_decibels, counted=counted)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.get_template("page.html").stream(
        version=VERSION,
        labels=labels,
        result=result,
        failed=sum(not entry.ok for entry in result.tensors),
        lowest=min((e.sqnr_db for e in result.tensors if e.sqnr_db is not None), default=None),
        causes=_causes(result),
        notes=[*result.get("findings", ()), *result.get("notes", ())],
        overview=overview(result.tensors),
        worst=list(zip(worst, maps, strict=True)),
        rows=map(_row, result.tensors),
        maps=[each.heat() for each in maps],
    )
    with replacing(Path(destination)) as stream:
        page.dump(stream, "utf-8", "backslashreplace")


def _causes(result: Result) -> list[tuple[tuple[str, str], int]]:
    """How many tensors have each finding, errors first."""
    counts = Counter((f.severity, f.code) for entry in result.tensors for f in entry.findings)
    return sorted(counts.most_common(), key=lambda item: item[0][0] != "error")


def _row(entry: Record) -> list[Any]:
    """A list, in the order that the script unpacks, is half the size of an object."""
    metrics = [entry[key] and float(f"{entry[key]:.7g}") for key in _METRICS]
    findings = [[f.severity, f.code, f.message] for f in entry.findings]
    return [entry.name, kind_of(entry.name), layer_of(entry.name), entry.ok, *metrics, findings]


def _number(value: float | None, spec: str = ".3g") -> str:
    return "\N{EN DASH}" if value is None else format(value, spec)


def _decibels(sqnr_db: float | None) -> str:
    if sqnr_db is None:
        return _number(None)
    return "exact" if sqnr_db == SQNR_LIMIT else f"{sqnr_db:.1f} dB"
