"""`dequantize`: every quantized tensor as floats."""

from collections import Counter
from typing import Any, get_args

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.source import PathName
from qtool.checkpoints.writing.destination import parse_destination
from qtool.commands.run import Run
from qtool.errors import QtoolError, listing
from qtool.kernels.dtypes import FLOAT8, FLOATS, INTEGERS, OUTPUT_FLOATS
from qtool.kernels.operands import Overflow
from qtool.notes import Allow, Notes
from qtool.planning.bare_codes import is_bare, warn_of_bare_codes
from qtool.planning.builder import PlanBuilder
from qtool.planning.options import Assignments, KeyNames, LayoutFlags, OutputOptions
from qtool.planning.output import prepare_output, rows_of, write
from qtool.results.records import Result
from qtool.scheduler import Cluster
from qtool.schemes.selection import Globs
from qtool.schemes.settings import CODE_KEYS, JsonSource, Rules, choice
from qtool.schemes.tensor import Tensor
from qtool.schemes.types import type_name

_ADVICE = "choose a wider --dtype, --overflow saturate or --overflow inf"

_CASTS = {"floats": FLOATS, "all": (*FLOATS, *INTEGERS, "bool")}


def dequantize(
    src: PathName,
    dst: PathName,
    *,
    dtype: str = "auto",
    cast: str | None = None,
    overflow: str = "error",
    set: Assignments = (),
    unset: KeyNames = (),
    no_vision: bool = False,
    base: PathName | None = None,
    params: JsonSource | None = None,
    max_shard_size: int | str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    dry_run: bool = False,
    allow: Allow = None,
    threads: int | None = None,
    cluster: Cluster = None,
    **described: Any,
) -> Result:
    """Decode the quantized tensors of `src` and copy the others.

    The further keywords `type`, `scale`, `zero_point`, `per_tensor`, `axis`, `group_size` and
    `block_shape` describe the tensors whose file lacks those facts.
    """
    with Run(threads, cluster, allow=allow) as run:
        run.sources.use_base(base, src)
        dtype = type_name(dtype, ("auto", *OUTPUT_FLOATS), "--dtype")
        policy = choice("--overflow", overflow, get_args(Overflow))
        cast_types = _CASTS[choice("--cast", cast, _CASTS)] if cast else ()
        flags, rules = run.options.settings(described, CODE_KEYS), run.options.params(params)
        if flags.said():
            entries = {glob: entry.over(flags) for glob, entry in rules.entries.items()}
            rules = Rules(entries | {"*": entries.get("*", flags)}, rules.option)
        parse_destination(dst, source_is_folder=True)  # fail before a pipe is drained
        source = run.open(src, rules)
        destination = parse_destination(dst, source.is_folder, max_shard_size)
        how = OutputOptions(flags=LayoutFlags(set=set, unset=unset, no_vision=no_vision))
        output = prepare_output(run, source, destination, how)
        output.select(include, exclude)
        builders, count = output.builders(), 0
        for builder in builders:
            selected = builder.model.selected
            decoded = {t.name for t in selected if t.quantized or t.type in (*FLOAT8, *cast_types)}
            _vet_bare_codes(selected, decoded, rules, run.notes)
            _add_all(builder, decoded, dtype, policy)
            count += len(decoded)
        if not count and not any(tensor.quantized for tensor in source.tensors.values()):
            run.notes.add("nothing_quantized", "note", _nothing_quantized(source, dtype))
        summary = write(run, output, builders, dry_run) | {"decoded": count}
        return run.result(summary, rows_of(builders, _source_type))


def _add_all(builder: PlanBuilder, decoded: set[str], dtype: str, policy: Overflow) -> None:
    model, values_by_dtype = builder.model, Counter[str]()
    for tensor in model.tensors.values():
        if tensor.name in decoded:
            target = (tensor.dtype or model.float_dtype) if dtype == "auto" else dtype
            values_by_dtype[target] += tensor.size
            builder.add_cast(tensor, target, overflow=policy, advice=_ADVICE)
        else:
            _require_describable(builder, tensor)
            builder.add_unchanged(tensor)
    if decoded:
        builder.plan.config_dtype = values_by_dtype.most_common(1)[0][0]


def _source_type(builder: PlanBuilder, name: str) -> dict[str, Any]:
    return {"source_type": builder.model.tensors[name].type}


def _nothing_quantized(source: Checkpoint, dtype: str) -> str:
    hint = "" if dtype == "auto" else f"; to make its floats {dtype}, add --cast floats"
    return f"nothing in {source.label} is quantized, so it is copied{hint}"


def _is_said_plain(tensor: Tensor, given: Rules) -> bool:
    """Given its own type and no scale. For every tensor at once, that is a scale left out."""
    facts = given.get(tensor.name)
    return facts.type == tensor.type and not facts.scale and given.glob_for(tensor.name) != "*"


def _vet_bare_codes(selected: list[Tensor], decoded: set[str], given: Rules, notes: Notes) -> None:
    """Narrow integers with no parameters are most likely codes that the user wants decoded."""
    bare = [tensor for tensor in selected if is_bare(tensor) and tensor.name not in decoded]
    bare = [tensor for tensor in bare if not _is_said_plain(tensor, given)]
    decodes_codes = any(tensor.quantized or tensor.type in FLOAT8 for tensor in selected)
    if bare and (given.entries or not decodes_codes):
        facts = given.get(bare[0].name)
        if facts.scale and facts.type:
            message = f"it is stored as {bare[0].type}, so the scale given for {facts.type} codes "
            message += "does not apply; name its own type, or --exclude it"
            raise QtoolError("missing_scale", message, bare[0].place)
        others = f" (nor for {listing(t.name for t in bare[1:])})" if bare[1:] else ""
        raise QtoolError(
            "missing_scale",
            f"it is {bare[0].type}, and no scale is stored or given for it{others}; give --scale "
            "or --params; for plain integers, --exclude copies them and --cast all converts them",
            bare[0].place,
        )
    warn_of_bare_codes(bare, notes)


def _require_describable(builder: PlanBuilder, tensor: Tensor) -> None:
    """A published layout's config is not carried over, and loaders know no other way to read it."""
    if not builder.model.source.is_evident(tensor) and not builder.can_copy(tensor):
        raise QtoolError(
            "partial",
            "it would stay quantized, but the written config and header would not describe it; "
            "dequantize every quantized tensor, or take out one with SRC::NAME",
            tensor.place,
        )
