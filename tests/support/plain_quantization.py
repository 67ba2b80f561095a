"""Quantization in plain NumPy, with faults to inject, so that no test leans on qtool's own."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from qtool.arrays import InMemory
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.commands.compare import compare
from qtool.schemes.scaled import Scaled
from qtool.schemes.tensor import Tensor
from tests.support.scalar_arithmetic import spread

CAUSES = {
    *("wrong_scale", "wrong_zero_point", "wrong_signedness"),
    *("transposed", "nibble_order", "clipped", "all_zero"),
    *("rotary_order", "misplaced", "wrong_values", "wrong_tensor"),
}


def weights(shape, seed=0):
    """Heavy tails, and rows and columns of unequal size, as trained weights have."""
    random = np.random.default_rng(seed)
    values = random.standard_t(8, shape) * 0.02
    for axis in {0, len(shape) - 1} if len(shape) > 1 else ():
        sizes = [n if k == axis else 1 for k, n in enumerate(shape)]
        values *= random.lognormal(0, 0.25, sizes)
    return values.astype(np.float32)


def per_block(operation, values, block):
    for axis, size in enumerate(block):
        values = operation.reduceat(values, np.arange(0, values.shape[axis], size), axis)
    return values


@dataclass(frozen=True)
class Coded:
    codes: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray
    block: tuple
    bits: int
    signed: bool

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def values(self):
        scale, zero_point = (
            spread(p, self.codes.shape, self.block) for p in (self.scale, self.zero_point)
        )
        return (self.codes - zero_point).astype(np.float32) * scale.astype(np.float32)

    @property
    def tensor(self):
        """Wide enough for codes and zero points that a fault has pushed out of range."""
        extremes = [p(x) for p in (np.min, np.max) for x in (self.codes, self.zero_point)]
        element = next(
            name
            for name in (
                "int8" if self.signed else "uint8",
                "int16" if self.signed or self.bits < 16 else "uint16",
                "int32",
            )
            if np.iinfo(name).min <= min(extremes) and max(extremes) <= np.iinfo(name).max
        )
        data = Scaled(
            InMemory(self.codes.astype(element)),
            element,
            InMemory(self.scale.astype(np.float32)),
            self.block,
            InMemory(self.zero_point.astype(np.int32)),
        )
        return Tensor("w", data, element, data.block_shape)

    def stored_as(self, form):
        return self.tensor if form == "codes" else self.values.astype(FLOATS[form])


FLOATS = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16}


def quantized(values, bits, block, signed=True, rounding=np.rint, shrink=1.0):
    """Symmetric if signed, else asymmetric. A 0 in `block` stands for the whole axis."""
    block = tuple(b or n for b, n in zip(block, values.shape, strict=True))
    low = np.minimum(per_block(np.minimum, values, block), 0) * shrink
    high = np.maximum(per_block(np.maximum, values, block), 0) * shrink
    lowest, highest = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    scale = (np.maximum(-low, high) if signed else high - low) / highest
    scale = np.where(scale == 0, 1, scale).astype(np.float32)
    zero_point = (np.zeros(scale.shape) if signed else np.rint(-low / scale)).astype(np.int64)
    codes = rounding(values / spread(scale, values.shape, block))
    codes = (codes + spread(zero_point, values.shape, block)).clip(lowest, highest)
    return Coded(codes.astype(np.int64), scale, zero_point, block, bits, signed)


def checkpoint(tensors):
    def tensor(name, x):
        if isinstance(x, Tensor):
            return replace(x, name=name)
        x = np.asarray(x)
        carried = x.view(f"u{x.itemsize}") if x.dtype.name.startswith(("bf", "float8")) else x
        return Tensor.plain(name, InMemory(carried, x.dtype.name))

    return Checkpoint("memory", {name: tensor(name, x) for name, x in tensors.items()})


def compared(a, b, **options):
    """The entry of one pair of arrays or tensors."""
    return compare(checkpoint({"w": a}), checkpoint({"w": b}), **options).tensors[0]


def codes(entry):
    return [finding["code"] for finding in entry["findings"]]


def causes(entry):
    return [code for code in codes(entry) if code in CAUSES]


def messages(entry):
    return " | ".join(finding["message"] for finding in entry["findings"])
