"""Where the matrices that a network multiplies by lie in the output.

Two renamings lie between them. transformers makes its parameters of the checkpoint's tensors, and
conversion makes the output's tensors of those too, so the checkpoint is where they meet.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from qtool.arrays import Array, Generated, whole
from qtool.calibration.rearranging import corner_line, find_inputs
from qtool.conversion.tensors import Origin
from qtool.kernels.operands import Data, Shape
from qtool.models.rules.steps import Step, run_backward, run_rearranging
from qtool.runtimes.streaming.network import StreamedNetwork
from qtool.runtimes.streaming.products import WeightProduct
from qtool.runtimes.tuning.targets import Target, matrix_of
from qtool.schemes.tensor import Tensor


class StoredMatrix(NamedTuple):
    name: str
    position: Shape  # in the tensor, if that is a stack
    is_transposed: bool  # against the parameter


class Place(NamedTuple):
    """A matrix of the output."""

    target: Target
    position: Shape
    input_axis: int
    order: Data  # for each of its inputs, which of the product's that is


class _Conversion(NamedTuple):
    sources: tuple[str, ...]
    steps: tuple[Step, ...]
    results: tuple[str, ...]


class Places:
    """`outputs` are all the output's tensors, and `targets` those of them that are quantized."""

    def __init__(
        self,
        streamed: StreamedNetwork,
        outputs: Mapping[str, Tensor],
        origins: Mapping[str, Origin],
        targets: Mapping[str, Target],
    ) -> None:
        self._weights, self._shapes, self._targets = streamed.weights, streamed.shapes, targets
        self._conversions: dict[str, _Conversion] = {}
        #: The checkpoint's tensors, with the values that they have once they are quantized.
        self._decoded: dict[str, Array] = {}
        self._traced: dict[tuple[str, ...], dict[tuple[str, Shape], list[Place]]] = {}
        self._stored: dict[str, dict[int, list[StoredMatrix]]] = {}
        for name in targets:
            if origin := origins.get(name):
                sources = tuple(tensor.name for tensor in origin.sources)
                conversion = _Conversion(sources, origin.rule.steps, origin.rule.targets)
            elif name in self._weights.tensors:
                conversion = _Conversion((name,), (), (name,))
            else:
                continue
            results = [targets.get(each) or outputs[each].data for each in conversion.results]
            restored = run_backward(conversion.steps, results)
            self._decoded |= dict(zip(conversion.sources, restored, strict=True))
            self._conversions |= dict.fromkeys(conversion.sources, conversion)

    def of_product(self, product: WeightProduct) -> list[Place]:
        """The quantized matrices of the output that hold rows of the product's weight."""
        places = []
        for stored in self._stored_matrices(product):
            if conversion := self._conversions.get(stored.name):
                input_axis = -2 if product.is_transposed != stored.is_transposed else -1
                if conversion.results not in self._traced:
                    self._traced[conversion.results] = self._trace(conversion, input_axis)
                places += self._traced[conversion.results][stored.name, stored.position]
        return places

    def decoded_weight(self, product: WeightProduct) -> torch.Tensor:
        """The product's weight as the output has it."""
        weight, parts = product.weight, []
        matrices = self._stored_matrices(product)
        if not any(stored.name in self._decoded for stored in matrices):
            return weight
        for stored in matrices:
            array = self._decoded.get(stored.name) or self._weights.tensors[stored.name].data
            matrix = matrix_of(array, stored.position)
            values = torch.from_numpy(np.array(matrix.values(whole(matrix.shape)), np.float32))
            parts.append(values.T if stored.is_transposed else values)
        joined = torch.cat(parts).contiguous().to(weight.device)
        return joined.as_strided(weight.shape, weight.stride())

    def decoded_rows(self, parameter: str, rows: torch.Tensor) -> torch.Tensor | None:
        """Some rows of an embedding as the output has it. None if that leaves it float."""
        if not (table := self._decoded.get(self._weights.stored_whole(parameter) or "")):
            return None
        distinct, places = rows.unique(return_inverse=True)
        columns = slice(0, table.shape[1])
        found = [table.values((slice(row, row + 1), columns)) for row in distinct.tolist()]
        return torch.from_numpy(np.concatenate(found)).to(rows.device)[places]

    def _stored_matrices(self, product: WeightProduct) -> list[StoredMatrix]:
        """Those that are joined by rows to make its weight. None if that is made in another way."""
        weights, parameter = self._weights, product.parameter
        position = (product.expert,) * (len(self._shapes[parameter]) - 2)
        if name := weights.stored_whole(parameter):
            return [StoredMatrix(name, position, is_transposed=False)]
        if name := weights.stored_transposed(parameter):
            return [StoredMatrix(name, position, is_transposed=True)]
        if parameter not in self._stored:
            by_expert = self._stored[parameter] = defaultdict(list)
            for part in [] if product.is_transposed else weights.parts(parameter):
                by_expert[part.expert].append(StoredMatrix(part.name, (), is_transposed=False))
        return self._stored[parameter][product.expert]

    def _trace(
        self, conversion: _Conversion, input_axis: int
    ) -> dict[tuple[str, Shape], list[Place]]:
        """Send numbers through the steps, to see where each stored matrix and each input goes."""
        shapes = [self._weights.tensors[name].shape for name in conversion.sources]
        matrices: list[tuple[str, Shape]] = []
        numbered: list[Array] = []
        for name, shape in zip(conversion.sources, shapes, strict=True):
            numbered.append(Generated(shape, "int64", partial(_matrix_number, len(matrices))))
            matrices += [(name, position) for position in np.ndindex(shape[:-2])]
        inputs: list[Array] = [Generated(s, "int64", lambda *at: at[input_axis]) for s in shapes]
        found: dict[tuple[str, Shape], list[Place]] = defaultdict(list)
        for name, matrix_numbers, input_numbers in zip(
            conversion.results,
            run_rearranging(conversion.steps, numbered),
            run_rearranging(conversion.steps, inputs),
            strict=True,
        ):
            target, (axis, order) = self._targets.get(name), find_inputs(input_numbers)
            if target is None or axis is None or len(order) != shapes[0][input_axis]:
                continue
            for position in np.ndindex(target.shape[:-2]):
                matrix, output_axis = matrix_of(matrix_numbers, position), -3 - axis
                for number in np.unique(corner_line(matrix, output_axis, at_end=False)):
                    found[matrices[number]].append(Place(target, position, axis, order))
        return found


def _matrix_number(first: int, *indices: Data) -> Data:
    return first + (indices[0] if len(indices) > 2 else 0 * indices[0])
