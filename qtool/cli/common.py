"""What commands share: their options, and the way from a function's result to the screen."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from qtool.cli import output, progress, signals
from qtool.cli.ordering import sort_layers
from qtool.cli.output import Printer
from qtool.errors import QtoolError
from qtool.notes import ALLOWABLE

if TYPE_CHECKING:
    from qtool.results.records import Result

Function = TypeVar("Function", bound=Callable[..., Any])
Decorator = Callable[[Function], Function]


#: Notes that something of the source is not in the output, which `--quiet` does not hide.
_LOSSES = ("left_behind", "other_weights")

#: Put before an argument that only looks like an option. No real argument can hold it.
NO_OPTION = "\0"


class _Path(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(value.removeprefix(NO_OPTION), param, ctx)


def together(*decorators: Decorator[Any]) -> Decorator[Any]:
    """Several options as one decorator, listed in the order given."""

    def decorate(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def path_argument(name: str) -> Decorator[Any]:
    """A path that the shell completes, and that the command itself checks."""
    return click.argument(name, type=_Path(readable=False, allow_dash=True))


def params_option(flag: str = "--params", of: str = "the source") -> Decorator[Any]:
    return click.option(
        flag, metavar="JSON", help=f"Facts that {of} lacks, by glob: a file name or the text."
    )


base_option = click.option(
    "--base", metavar="SRC", help="For a source that is a PEFT adapter: the model to merge it into."
)

cluster_option = click.option(
    "--cluster", metavar="ADDRESS", help="Work on a Dask cluster: its scheduler's address or file."
)

running = together(
    click.option(
        "--allow",
        metavar="CODE",
        multiple=True,
        help=f"Only warn of faults with this code: {', '.join(ALLOWABLE)}.",
    ),
    click.option(
        "--threads", metavar="N", type=int, help="Threads to use.  [default: the CPUs available]"
    ),
    click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object."),
    click.option("-q", "--quiet", is_flag=True, help="Leave out progress, notes and summaries."),
)
everywhere = together(
    click.option("--include", metavar="GLOB", multiple=True, help="Work only on these tensors."),
    click.option("--exclude", metavar="GLOB", multiple=True, help="Do not work on these tensors."),
    running,
)


def perform(
    function: Callable[..., "Result"],
    render: Callable[["Result", Printer], None],
    options: dict[str, Any],
    *,
    report_is_the_point: bool = False,
) -> int:
    """Call `function(**options)`, print its result, and return the exit status.

    Options that were not given are left out, so the function's own defaults hold. `--quiet` hides
    the report of a success, unless that report is all that the command is for.
    """
    from qtool import scheduler

    as_json, quiet = options.pop("as_json"), options.pop("quiet")
    shows_notes = not (as_json and output.stdout_is_data)  # the JSON then goes to stderr
    display = progress.ProgressDisplay(
        shows_bars=sys.stderr.isatty() and not quiet, notes_backend=shows_notes and not quiet
    )
    token = scheduler.progress.set(display)
    try:
        with signals.unwinding():
            result = function(**{key: value for key, value in options.items() if value is not None})
    except QtoolError as error:
        if error.code != "closed_pipe" or not output.stdout_is_data:
            raise
        return 2  # the reader has gone, as `head` does, and needs no telling
    finally:
        scheduler.progress.reset(token)
    if as_json:
        output.results().json(result)
    elif report_is_the_point or not quiet or not result.ok:
        sort_layers(result.tensors)
        render(result, output.results())
    for note in result.notes:
        is_minor = note.severity == "note" and note.code not in _LOSSES
        if not (quiet and is_minor) and shows_notes:
            Printer(sys.stderr).message(note.severity, note.message)
    return 0 if result.ok else 1
