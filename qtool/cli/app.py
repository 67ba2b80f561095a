"""The command group, and how every way of ending becomes a message and an exit status."""

import gc
import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import click

from qtool.cli import common, output, signals
from qtool.errors import QtoolError, from_os_error, listing, suggest
from qtool.version import VERSION

#: Each is a module here with a `command`. It is imported only when it is run, or for help.
COMMANDS = (
    "inspect",
    "show",
    "dequantize",
    "quantize",
    "elementwise",
    "compare",
    "check",
    "convert",
    "trace",
    "evaluate",
    "calibrate",
)

_FAILED = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS:
            command: click.Command = importlib.import_module(f"qtool.cli.{cmd_name}").command
            return command
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        raise click.UsageError(f"no command '{cmd_name}'{suggest(cmd_name, COMMANDS)}", ctx)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Keep `-::NAME`, a tensor of standard input, from being taken for an option."""
        name, command, rest = super().resolve_command(ctx, args)
        options = [p for p in command.params if isinstance(p, click.Option)] if command else []
        valued = {flag for option in options if not option.is_flag for flag in option.opts}
        for at, argument in enumerate(rest):
            if argument.startswith("-::") and not (at and rest[at - 1] in valued):
                rest[at] = common.NO_OPTION + argument
        if command and not ctx.resilient_parsing:
            _refuse_contradictions(options, rest)
        return name, command, rest


def _refuse_contradictions(options: list[click.Option], arguments: list[str]) -> None:
    """click would take the last value of an option that is given twice, and say nothing."""
    repeatable: list[click.Parameter] = [
        click.Option([*option.opts, str(option.name)], is_flag=True)
        if option.is_flag
        else click.Option([*option.opts, str(option.name)], multiple=True)
        for option in options
    ]
    collector = click.Command(None, params=repeatable)
    given = collector.make_context(None, list(arguments), resilient_parsing=True).params
    for option in options:
        if not option.is_flag and not option.multiple:
            values = dict.fromkeys(given.get(str(option.name)) or ())
            if len(values) > 1:
                message = f"{option.opts[-1]} is given more than once, as {listing(values)}"
                raise click.UsageError(f"{message}; it takes one value")


def _print_version(ctx: click.Context, param: click.Parameter, wanted: bool) -> None:
    if wanted and not ctx.resilient_parsing:
        from qtool import kernels
        from qtool.arrays.pipeline import backend

        backend()
        click.echo(f"qtool {VERSION}, backend {kernels.describe()}")
        ctx.exit()


@click.group(
    "qtool",
    cls=_Commands,
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_version,
    help="Show the version and the backend in use.",
)
@click.pass_context
def app(ctx: click.Context) -> None:
    """Make, inspect, convert and check quantized tensor files.

    A source is a safetensors, GGUF, PyTorch, ONNX, TFLite, npz or npy file, a model folder or a
    folder of dumps, by path or by URL; or - for standard input. SRC::NAME selects one tensor.

    Exit status: 0 success; 1 compare, check or evaluate found a problem; 2 anything else.

    \b
    Examples:
      qtool dequantize model-gptq/ model-float/
      qtool quantize hf://HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf --type Q4_K_M
      qtool compare original.safetensors int8.safetensors --min-sqnr 30
    """
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help(), err=True)
        ctx.exit(_FAILED)


def invoke(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit status."""
    output.stdout_is_data = False
    try:
        status = app.main(list(arguments), "qtool", standalone_mode=False)
        return int(status or 0)
    except click.ClickException as error:
        ctx = getattr(error, "ctx", None)
        hint = f"; see '{ctx.command_path} --help'" if ctx else ""
        message = error.format_message().replace(common.NO_OPTION, "")
        failure = QtoolError("usage", message.rstrip(".") + hint)
    except QtoolError as error:
        failure = error
    except OSError as error:
        failure = from_os_error(error, "" if error.filename else "stdout")
    except Exception as error:  # status 1 would tell a script that a comparison had failed
        if os.environ.get("QTOOL_TRACEBACK"):
            raise
        failure = QtoolError(
            "internal",
            f"{type(error).__name__}: {error} (a bug in qtool; QTOOL_TRACEBACK=1 shows where)",
        )
    if any("://" in argument for argument in arguments):
        from qtool.storage.location import without_secrets

        failure = QtoolError(failure.code, without_secrets(failure.message, arguments))
    try:
        output.print_failure(failure, as_json="--json" in arguments)
    except OSError:  # stdout is full; if stderr is too, the status must do
        with suppress(OSError):
            output.print_failure(failure, as_json=False)
    return _FAILED


def run_program() -> NoReturn:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller, who wants none of it
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    status, stopped_by = _FAILED, None
    try:
        status = invoke(sys.argv[1:])
    except signals.Stopped as stop:
        stopped_by = stop.args[0]
        with suppress(OSError):
            for note in getattr(stop, "__notes__", ()):
                output.Printer(sys.stderr).message("note", note)
    if stopped_by:  # only now has the traceback let go of all that has to be cleaned up
        signals.die_of(stopped_by)
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # reported already; Python would do so again, and change the status
            output.silence(stream)
    gc.freeze()  # spares the exit a last collection, a tenth of a tiny job's time
    sys.exit(status)
