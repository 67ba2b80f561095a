"""From output tensors to a file, a stream or a folder."""

import io
import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.writing import sharding
from qtool.checkpoints.writing.destination import Destination, terminal_error
from qtool.checkpoints.writing.shard import Job
from qtool.errors import QtoolError, blame, counted, from_os_error, listing
from qtool.jsontext import Json
from qtool.kernels.dtypes import FLOAT8
from qtool.layouts import LAYOUT_FILES, without_layout
from qtool.layouts.writer import Writer
from qtool.models.config import rewritten
from qtool.ops.run import Run
from qtool.schemes.fitting.encoding import Tally
from qtool.schemes.tensor import Tensor
from qtool.storage.atomic import refuse_sources, replacing, require_room


@dataclass
class Plan:
    source: Checkpoint
    destination: Destination
    writer: Writer
    #: What to write. Writing empties the list, so that each tensor's scratch space can be freed.
    tensors: list[Tensor] = field(default_factory=list)
    tallies: dict[str, Tally] = field(default_factory=dict)
    #: Whether the source's config, side files and header entries still describe the tensors.
    keeps_layout: bool = False
    config_dtype: str | None = None


def write(run: Run, plan: Plan, dry_run: bool) -> list[int]:
    """Write, or with `dry_run` only validate. Returns the size of each file of tensors."""
    if plan.destination.kind == "folder":
        return _write_folder(run, plan, dry_run)
    destination = plan.destination
    if destination.holds_one_array:
        _require_one_array(run, plan.tensors, destination)
    job = _job(plan, plan.tensors, plan.source.metadata)
    if destination.kind == "file":
        refuse_sources(destination.path, run.files)
        require_room(Path(os.path.realpath(destination.path)), job.sink.size, destination.label)
    elif destination.label == "-":
        refuse_sources(1, run.files, "stdout")
    if not dry_run:
        opened = replacing(destination.path) if destination.kind == "file" else _stream(destination)
        with opened as stream, run.executing(job.sink.size) as execute:
            job.write(stream, execute)
            run.verify_sources()
    return [job.sink.size]


def _job(plan: Plan, tensors: list[Tensor], source_metadata: dict[str, str]) -> Job:
    kept = source_metadata if plan.keeps_layout else without_layout(source_metadata)
    metadata = {key: value for key, value in kept.items() if key != "qtool"}
    metadata.setdefault("format", "pt")
    metadata |= plan.writer.metadata(tensor.name for tensor in tensors)
    with blame(plan.destination.label):
        job = Job.of(tensors, metadata, plan.destination.container)
    tensors.clear()
    return job


def _require_one_array(run: Run, tensors: list[Tensor], destination: Destination) -> None:
    is_npy = destination.container == "npy"
    if len(tensors) != 1:
        names = listing(tensor.name for tensor in tensors)
        holds = f"one tensor, not {len(tensors)} ({names}); choose one with SRC::NAME"
    elif len(tensors[0].stored) != 1:
        holds = "no scales; dequantize the tensor, or write .safetensors or .npz"
    elif is_npy and tensors[0].type in FLOAT8 and not tensors[0].quantized:
        holds = f"no {tensors[0].type}; dequantize the tensor, or write .safetensors or .npz"
    else:
        if is_npy and tensors[0].type == "bfloat16":
            run.note("widened", "note", "npy has no bfloat16, so the values are saved as float32")
        return
    raise QtoolError("usage", f"a .{destination.container} file holds {holds}", destination.label)


@contextmanager
def _stream(destination: Destination) -> Iterator[IO[bytes]]:
    """The raw file closes first, so that a failure flushes nothing into a pipe that may be full."""
    is_stdout = destination.label == "-"
    try:
        if is_stdout:
            sys.stdout.flush()
        with io.FileIO(
            sys.stdout.fileno() if is_stdout else destination.path, "w", not is_stdout
        ) as raw:
            if raw.isatty():
                raise terminal_error(destination.label)
            stream = io.BufferedWriter(raw)
            yield stream
            stream.flush()
    except OSError as error:
        raise from_os_error(error, "stdout" if is_stdout else destination.label) from error


def _write_folder(run: Run, plan: Plan, dry_run: bool) -> list[int]:
    from qtool.storage.staging import Staging

    source, destination = plan.source, plan.destination
    shards = sharding.split(plan.tensors, source, destination.max_shard_size)
    documents = sharding.index_of(shards, source) | _config(plan)
    outdated = set(documents) | (set() if plan.keeps_layout else LAYOUT_FILES)
    copies, others = sharding.side_files(source, outdated, destination.path)
    if others:
        message = f"not copied, as they are other weights or links to no file: {listing(others)}"
        run.note("left_behind", "note", message)
    plan.tensors.clear()
    own_metadata = {contents.file.path: contents.metadata for contents in source.files}
    merged = source.metadata
    jobs = {
        name: _job(plan, group, own_metadata.get(Path(source.folder or "", name), merged))
        if len(shards) > 1 and not destination.max_shard_size
        else _job(plan, group, merged)
        for name, group in shards.items()
    }
    sizes = {name: job.sink.size for name, job in jobs.items()}
    staging = Staging(destination.path, run.fingerprint(job.sink.header for job in jobs.values()))
    kept = [name for name in jobs if staging.finished(name) is not None]
    remaining = sum(sizes.values()) - sum(sizes[name] for name in kept)
    needed = remaining + sum(path.stat().st_size for path in copies.values())
    require_room(staging.root, needed - staging.stale_bytes(kept), destination.label)
    if dry_run:
        return list(sizes.values())
    resumed = 0
    with staging.building(list(jobs)), run.executing(remaining) as execute:
        for name, job in jobs.items():
            losses = {t: plan.tallies[t].parts for t in job.tensors if t in plan.tallies}
            if (earlier := staging.finished(name)) is not None:
                resumed += 1
                for tensor, parts in losses.items():
                    parts += earlier[tensor]
                continue
            with staging.shard(name, losses, is_last=name == next(reversed(jobs))) as stream:
                job.write(stream, execute)
        run.verify_sources()  # once will do: a changed source also stops shards being resumed
        for name, path in copies.items():
            shutil.copyfile(path, staging.path_for(name))
        for name, document in documents.items():
            staging.path_for(name).write_bytes(json.dumps(document, indent=2).encode() + b"\n")
    if resumed:
        run.note("resumed", "note", f"resumed, keeping {counted(resumed, 'finished shard')}")
    return list(sizes.values())


def _config(plan: Plan) -> dict[str, Json]:
    """The new `config.json`; nothing if the old one is still true, or there is none."""
    config, quantization = plan.source.config, plan.writer.quantization_config(plan.tensors)
    if plan.keeps_layout and not quantization:
        return {}
    if not plan.source.has_config and (plan.writer.name == "qtool" or not quantization):
        return {}
    dtype = plan.writer.config_dtype if quantization else None
    return {"config.json": rewritten(config, quantization, dtype or plan.config_dtype)}
