"""`qtool elementwise`."""

from typing import TYPE_CHECKING, Any

import click

from qtool.cli import common, writing
from qtool.errors import counted, suggest

if TYPE_CHECKING:
    from qtool.results.records import Result


class _TakesNegativeNumbers(click.Command):
    """click lets `-1.5` through only with every unknown option, so those are caught here."""

    ignore_unknown_options = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        known = [name for param in self.get_params(ctx) for name in param.opts if name[0] == "-"]
        options = args[: args.index("--")] if "--" in args else args
        for name in (argument.partition("=")[0] for argument in options):
            if name.startswith("--") and name not in known and not ctx.resilient_parsing:
                raise click.UsageError(f"no option '{name}'{suggest(name, known)}", ctx)
        return super().parse_args(ctx, args)


@click.command("elementwise", cls=_TakesNegativeNumbers)
@click.argument("op")
@common.path_argument("a")
@common.path_argument("b")
@common.path_argument("dst")
@writing.code_options("The type of the result; float32 leaves it unquantized.  [default: A's]")
@writing.fitting_options
@click.option("--allow-missing", is_flag=True, help="Copy A's unpaired tensors, and ignore B's.")
@common.base_option
@common.params_option("--params-a", "A")
@common.params_option("--params-b", "B")
@writing.destination_options
@common.everywhere
def command(**options: Any) -> int:
    """Add, multiply or compare tensors, value by value.

    OP is add, sub, mul, div, min, max, squared_diff, power or prelu; or equal, not_equal, greater,
    greater_equal, less or less_equal. It works on real values, with NumPy's broadcasting. Tensors
    pair by name. A side that is one tensor or a number is applied to every tensor of the other.
    Without --scale, the result's scale is fitted.

    \b
    Examples:
      qtool elementwise mul samples/int8.safetensors -0.5 out/halved.safetensors
      qtool elementwise sub samples/float.safetensors samples/int8.safetensors out/error.npz
    """
    from qtool.commands.elementwise import elementwise

    return writing.perform(elementwise, _headline, options)


def _headline(result: "Result") -> str:
    return f"{result.summary.computed:,} of {counted(result.summary.tensors, 'tensor')} computed"
