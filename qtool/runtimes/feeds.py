"""From the tensors of a source to the inputs that a model takes."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from qtool import kernels
from qtool.arrays import Array, Cast, InMemory, Unreadable, whole
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import QtoolError, blame, counted, listing
from qtool.kernels.dtypes import CARRIERS, FLOATS, INTEGERS, OUTPUT_FLOATS, integer_range
from qtool.kernels.operands import Data, Piece
from qtool.layouts.shared.graphs import scaled_along
from qtool.layouts.shared.retyping import retyped
from qtool.notes import Notes
from qtool.runtimes.graphs import Computed, Port
from qtool.schemes.scaled import Scaled
from qtool.schemes.settings import Rules, Settings
from qtool.schemes.tensor import Activation, Tensor


def expectation(ports: Sequence[Port]) -> str:
    return f"the model expects {', '.join(map(str, ports)) or 'no input'}"


def feeds_for(
    notes: Notes, ports: Sequence[Port], source: Checkpoint, params: Rules
) -> list[Computed]:
    with blame(source.label):
        tensors = _paired(ports, source.tensors)
    feeds = []
    for port, tensor in zip(ports, tensors, strict=True):
        with blame(tensor.place):
            if port.dtype not in (*FLOATS, *INTEGERS, "bool"):
                raise QtoolError("unsupported", f"qtool cannot make the model's input {port}")
            tensor = _described(tensor, port, params.get(tensor.name))
            _require_shape(tensor, port)
            data = np.array(_converted(notes, tensor, port), CARRIERS[port.dtype], order="C")
        feeds.append(Computed(port.key, port.dtype, tensor.shape, data))
    return feeds


def _paired(ports: Sequence[Port], tensors: Mapping[str, Tensor]) -> list[Tensor]:
    if len(ports) == len(tensors) == 1:
        return list(tensors.values())
    names = [port.alias if port.name not in tensors and port.alias else port.name for port in ports]
    missing = [port.name for port, name in zip(ports, names, strict=True) if name not in tensors]
    faults = [f"it lacks {listing(missing, 8)}"] if missing else []
    if extra := [name for name in tensors if name not in names]:
        faults.append(f"the model has no input {listing(extra, 8)}")
    if faults:
        advice = "; choose one tensor with INPUT::NAME" if len(ports) == 1 and tensors else ""
        raise QtoolError("no_match", f"{', and '.join(faults)}; {expectation(ports)}{advice}")
    return [tensors[name] for name in names]


def _described(tensor: Tensor, port: Port, facts: Settings) -> Tensor:
    """A dump of which nothing was said has the type and shape of the input that it is for."""
    data = tensor.data
    if not isinstance(data, Unreadable):
        return tensor
    is_dump = data.raw is not None and data.error.code == "needs_params"
    if not is_dump or facts.said() or port.shape is None or port.shape.count(None) > 1:
        raise data.error
    step = prod(n for n in port.shape if n is not None) * CARRIERS[port.dtype].itemsize
    count = data.nbytes // step if step and None in port.shape else 1
    if data.nbytes != count * step:
        message = (
            f"it has {data.nbytes:,} bytes, but the model expects {port}, which takes {step:,}"
        )
        raise QtoolError("shape", message + " for each ?" * (None in port.shape))
    shape = tuple(count if n is None else n for n in port.shape)
    return Tensor.plain(tensor.name, retyped(data, Settings(port.dtype, shape=shape)), tensor.file)


def _require_shape(tensor: Tensor, port: Port) -> None:
    shape, wanted = tensor.shape, port.shape
    if wanted is None or (
        len(shape) == len(wanted)
        and all(m in (n, None) for n, m in zip(shape, wanted, strict=True))
    ):
        return
    message = f"its shape is {list(shape)}, but the model expects {port}"
    if None not in wanted and prod(shape) == prod(n or 0 for n in wanted):
        is_reordered = [n for n in shape if n != 1] != [n for n in wanted if n != 1]
        message += f"; --params can give it another `{'permute' if is_reordered else 'shape'}`"
    raise QtoolError("shape", message)


def _converted(notes: Notes, tensor: Tensor, port: Port) -> Data:
    codes, takes_floats = port.codes, port.dtype in FLOATS
    if tensor.data.dtype.startswith("complex"):
        raise QtoolError("usage", f"it is {tensor.type}, but the model expects {port}")
    if not tensor.size:
        return np.empty(tensor.shape)
    if codes and tensor.real and not takes_floats:
        return _encoded(tensor.data, codes)
    if not takes_floats:
        return _whole_numbers(tensor, port)
    data = tensor.data
    if codes and not tensor.real and data.dtype == codes.type:
        message = f"'{tensor.name}' is {codes.type}, so it is taken as the codes of '{codes.name}'"
        notes.add("codes", "note", message)
        data = _scaled(data, codes)
    if data.dtype == port.dtype:
        return data.load()
    return Cast(data, port.dtype if port.dtype in OUTPUT_FLOATS else "float32").load()


def _scaled(array: Array, codes: Activation) -> Scaled:
    scale = InMemory(np.array(codes.scale, np.float32))
    zero_point = InMemory(np.array(codes.zero_point or (0,), np.int64))
    return scaled_along(array, codes.type, scale, zero_point, codes.axis or 0)


def _encoded(values: Array, codes: Activation) -> Data:
    box = whole(values.shape)
    scaling = _scaled(InMemory(np.zeros(values.shape, codes.type)), codes).scaling(box)
    piece = Piece(values.values(box), "float32")
    made = kernels.encode(piece, codes.type, scaling, codes.rounding or "half_even")
    if made.nans:
        raise QtoolError("nan", f"{codes.type} has no code for its {counted(made.nans, 'NaN')}")
    return made.data


def _whole_numbers(tensor: Tensor, port: Port) -> Data:
    """Codes, ids or flags, refused unless the input's dtype holds each of them."""
    data = tensor.data
    exact = not tensor.real or data.dtype == "float64"
    values = data.load() if exact else data.values(whole(data.shape))
    lowest, highest = (0, 1) if port.dtype == "bool" else integer_range(port.dtype)
    if tensor.real and (fractions := values != np.rint(values)).any():
        found = values[fractions].flat[0].item()
    elif values.min().item() < lowest:
        found = values.min().item()
    elif values.max().item() > highest:
        found = values.max().item()
    else:
        return values
    advice = "; integers are taken as codes, so give real values as floats" if port.codes else ""
    raise QtoolError("usage", f"it holds {found:g}, but the model expects {port}{advice}")
