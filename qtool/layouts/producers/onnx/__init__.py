"""ONNX: only the node that reads a constant tells whether it is codes, and what its scale is."""

from collections import defaultdict
from functools import partial

import numpy as np

from qtool.arrays import Array, Unreadable
from qtool.errors import QtoolError, listing
from qtool.formats.onnx import Graph
from qtool.kernels.dtypes import FLOAT4, OUTPUT_FLOATS, integer_bits
from qtool.layouts.inventory import Decoded, Inventory
from qtool.layouts.producers.onnx import roles
from qtool.layouts.producers.onnx.activations import activation_of
from qtool.layouts.producers.onnx.operators import Use, Wiring
from qtool.layouts.producers.onnx.unexplained import Suspicion
from qtool.layouts.producers.onnx.weights import read_as
from qtool.layouts.shared.graphs import add_activation, mark_ends, place_tensors, refuse_codes
from qtool.schemes.scaled import Scaled


def claim(inventory: Inventory) -> None:
    for contents in inventory.files:
        if contents.container == "onnx":
            _claim_graph(inventory, contents.facts)


def _claim_graph(inventory: Inventory, graph: Graph) -> None:
    wiring = Wiring(graph)
    weights: dict[str, list[Use]] = defaultdict(list)
    computed: dict[str, Use] = {}
    parameters: set[str] = set()
    for use in (use for node in graph.nodes for use in wiring.uses(node)):
        parameters.update(map(wiring.constant, (use.scale, use.zero_point, use.input_scale)))
        if source := wiring.source(use.codes)[0]:
            weights[source].append(use)
        elif use.codes:
            computed.setdefault(use.codes, use)

    suspicion = Suspicion(wiring)
    for name, found in graph.constants.items():
        if isinstance(found.stored, Unreadable):
            continue
        if uses := weights.get(name):
            own = () if uses[0].input_scale else (uses[0].scale, uses[0].zero_point)
            parts = [name, *filter(None, map(wiring.constant, own))]
            inventory.claim(name, "onnx", parts, partial(_build, wiring, uses))
        elif name not in parameters and (why := suspicion.about(name, found)):
            refuse_codes(inventory, "onnx", name, found, why)
        elif name in parameters or name in graph.literals or _is_whole_or_packed(found.element):
            inventory.arrays.pop(name, None)  # part of the program, not of the weights
    place_tensors(inventory, list(graph.constants), partial(roles.placed, wiring))

    for found_activation in filter(None, (activation_of(wiring, use) for use in computed.values())):
        add_activation(inventory, *found_activation)
    mark_ends(inventory, graph.inputs, graph.outputs)


def _build(wiring: Wiring, uses: list[Use]) -> Decoded:
    """A tied embedding is given as its output head has it, without the padding of its rows."""
    first, *others = sorted(uses, key=lambda use: use.node.op != "MatMulNBits")
    scaled = read_as(wiring, first)
    for other in others:
        theirs = read_as(wiring, other)
        if (first.node.op, other.node.op) == ("MatMulNBits", "GatherBlockQuantized"):
            alike = first.group == other.group and len(theirs.shape) == 2
            theirs = theirs.transposed((1, 0)) if alike else theirs
        else:
            alike = (scaled.shape, scaled.block_shape) == (theirs.shape, theirs.block_shape)
        if not (alike and _same_parameters(scaled, theirs)):
            scales = listing(use.input_scale or use.scale for use in (first, other))
            raise QtoolError(
                "ambiguous",
                f"{first.node.op} and {other.node.op} read it with different parameters "
                f"(the scales are {scales}), so it has no one set of values",
            )
    dtype = scaled.scale.dtype if scaled.scale.dtype in OUTPUT_FLOATS else None
    if first.node.op == "MatMulBnb4":  # its blocks may run across rows
        return Decoded(
            scaled, "fp4" if scaled.element == FLOAT4 else "nf4", (first.group, 1), dtype
        )
    return Decoded(scaled, scaled.element, dtype=dtype)


def _same_parameters(a: Scaled, b: Scaled) -> bool:
    def same(x: Array | None, y: Array | None) -> bool:
        if x is None or y is None or x is y:
            return x is y
        boxes = x.pieces()
        return x.shape == y.shape and all(
            np.array_equal(x.values(at), y.values(at)) for at in boxes
        )

    pairs = (a.scale, b.scale), (a.zero_point, b.zero_point), (a.bias, b.bias)
    return a.element == b.element and all(same(*pair) for pair in pairs)


def _is_whole_or_packed(element: str) -> bool:
    return bool(integer_bits(element)) or element in ("bool", FLOAT4)
