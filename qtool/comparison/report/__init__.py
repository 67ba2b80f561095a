"""The HTML report of a comparison: one file that needs no network."""

from collections import Counter
from itertools import islice
from typing import Any

from qtool.checkpoints.writing.output_file import OutputFile
from qtool.comparison.entries import first_failure
from qtool.comparison.report.depths import Depth, depths_of
from qtool.comparison.report.error_map import Plot
from qtool.comparison.report.overview import SHADES, overview
from qtool.comparison.report.ranking import BY_KL, decibels, headline, is_nonfinite, state
from qtool.comparison.report.shortlist import Shortlist
from qtool.errors import counted
from qtool.models.kinds import kind_of
from qtool.results.records import Record, Result
from qtool.scheduler import Scheduler
from qtool.version import VERSION

__all__ = ["Shortlist", "write_report"]

_WORST = 6
_METRICS = ("sqnr_db", "max_abs_error", "mean_abs_error", "rmse", "cosine", "predicted_kl")


def write_report(
    scheduler: Scheduler,
    file: OutputFile,
    result: Result,
    shortlist: Shortlist,
    labels: tuple[str, str],
) -> None:
    """The tensors of the shortlist are read again, for their plots."""
    import jinja2

    ranking = shortlist.ranking
    ranked = sorted(result.tensors, key=ranking.severity)
    plots = shortlist.plots(scheduler)
    worst = (entry for entry in ranked if not entry.ok or entry.name in plots)

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=_number, decibels=decibels, counted=counted, headline=headline, state=state
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    rank_of = {entry.name: at for at, entry in enumerate(ranked)}
    depths = depths_of(entry.name for entry in result.tensors)
    page = environment.get_template("page.html").stream(
        version=VERSION,
        labels=labels,
        result=result,
        states=Counter(map(state, result.tensors)),
        has_nonfinite=any(map(is_nonfinite, ranked)),
        lowest=min((e.sqnr_db for e in result.tensors if e.sqnr_db is not None), default=None),
        causes=_causes(result),
        notes=[*result.get("findings", ()), *result.get("notes", ())],
        ranking=ranking,
        by_kl=ranking is BY_KL,
        first_failure=first_failure(result.tensors),
        overview=overview(result.tensors, depths, ranking),
        shades=SHADES,
        worst=[(entry, rank_of[entry.name]) for entry in islice(worst, _WORST)],
        plotted=len(plots),
        differing=shortlist.differing,
        rows=(
            _row(entry, rank_of[entry.name], depths.get(entry.name), plots.get(entry.name))
            for entry in result.tensors
        ),
    )
    with file.writing() as stream:
        page.dump(stream, "utf-8", "backslashreplace")


def _causes(result: Result) -> list[tuple[tuple[str, str], int]]:
    """How many tensors have each finding, errors first."""
    counts = Counter((f.severity, f.code) for entry in result.tensors for f in entry.findings)
    return sorted(counts.most_common(), key=lambda item: item[0][0] != "error")


def _row(entry: Record, rank: int, depth: Depth | None, plot: Plot | None) -> list[Any]:
    """A list, in the order that the script unpacks, is half the size of an object."""
    place = entry.name, kind_of(entry.name), depth
    metrics = [entry.get(key) and float(f"{entry[key]:.7g}") for key in _METRICS]
    findings = [[f.severity, f.code, f.message] for f in entry.findings]
    about = " \N{MIDDLE DOT} ".join(filter(None, [entry.type_b, entry.get("node")]))
    return [*place, entry.ok, *metrics, rank, entry.shape, about, findings, plot]


def _number(value: float | None, spec: str = ".3g") -> str:
    return "\N{EN DASH}" if value is None else format(value, spec)
