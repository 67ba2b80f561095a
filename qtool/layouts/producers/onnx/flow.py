"""The values that an ONNX model computes, as a trace has them.

Codes stand for the float value that they are made from and for those that they are decoded to, so
that a quantized model has the tensors of its original and not three times as many.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable

from qtool.formats.onnx import Graph, Node
from qtool.layouts.producers.onnx.activations import listed_name
from qtool.layouts.producers.onnx.operators import INTEGER_PRODUCTS, MOVES, Use, Wiring

#: Operators whose results are codes with the parameters of their first input.
_KEEP_PARAMETERS = (*MOVES, "Identity", "MaxPool", "Split", "Tile", "DepthToSpace", "SpaceToDepth")
#: What onnxruntime's quantizer adds to the name of a value.
_SUFFIX = "_quantized"
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")


class Flow:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.wiring = Wiring(graph)
        self.nodes = _in_order([node for node in graph.nodes if node.number is not None])
        made = [*graph.inputs, *(value for node in self.nodes for value in node.outputs if value)]
        #: The parameters of the values that are codes.
        self.codes = self._find_codes(set(made))
        #: From each value to the tensor of the trace that stands for it, and the other way.
        self._names: dict[str, str] = {}
        self.values: dict[str, str] = {}
        self._weights: set[str] = set()
        for value in made:
            self._place(value)

    def named(self, values: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(self._names[value] for value in values if value in self._names))

    def originals(self) -> dict[str, str]:
        """For codes that keep their own name, the name of the float value, if it is known."""
        originals = {}
        for name in filter(self.codes.__contains__, self.values):
            maker = self.wiring.makers.get(name)
            if maker and maker.op in ("QuantizeLinear", "DynamicQuantizeLinear"):
                originals[name] = self._names.get(maker.input(0), maker.input(0))
            elif name.endswith(_SUFFIX):
                originals[name] = name.removesuffix(_SUFFIX)
        return originals

    def _find_codes(self, made: set[str]) -> dict[str, Use]:
        codes: dict[str, Use] = {}
        for node in self.nodes:
            if node.op == "DynamicQuantizeLinear" and len(node.outputs) == 3:
                codes[node.outputs[0]] = Use(node, *node.outputs)
            for use in () if node.op in INTEGER_PRODUCTS else self.wiring.uses(node):
                parameters = filter(None, (use.scale, use.zero_point))
                is_known = all(p in made or self.wiring.constant(p) for p in parameters)
                if use.codes in made and use.scale and is_known and not use.input_scale:
                    codes.setdefault(use.codes, use)
        for node in self.nodes:
            given = codes.get(node.input(0))
            if given and node.op in _KEEP_PARAMETERS and self._has_one_scale(given):
                for value in node.outputs[: None if node.op == "Split" else 1]:
                    codes.setdefault(value, given)
        return codes

    def _has_one_scale(self, use: Use) -> bool:
        scale = self.graph.constants.get(self.wiring.constant(use.scale))
        return scale.size == 1 if scale else use.node.op == "DynamicQuantizeLinear"

    def _place(self, value: str) -> None:
        maker, is_output = self.wiring.makers.get(value), value in self.graph.outputs
        op, source = (maker.op, maker.input(0)) if maker else ("", "")
        name = value
        if op in _CONVERSIONS and not is_output and self._is_weight(source):
            self._weights.add(value)
            return
        if op == "DynamicQuantizeLinear" and maker and value in maker.outputs[1:] and not is_output:
            return  # the parameters of its codes
        if op == "DequantizeLinear" and source in self.codes and source in self._names:
            name = self._names[source]
            if name == value or not is_output:
                self._names[value] = name
                return
            name = value
        elif value in self.codes and op != "DynamicQuantizeLinear":
            name = self._name_for_codes(value)
            if op == "QuantizeLinear" and self._is_only_quantized(source):
                self._rename(source, name)
        self._names[value], self.values[name] = name, value

    def _is_weight(self, value: str) -> bool:
        source, moves = self.wiring.source(value)
        is_looked_up = any(move.op == "Gather" for move in moves)
        return value in self._weights or bool(source and not is_looked_up)

    def _name_for_codes(self, codes: str) -> str:
        """The name that `inspect` lists, unless other codes or a float output need it."""
        name = listed_name(self.wiring, codes)
        holder = self.values.get(name)
        is_taken = holder in self.codes or holder in self.graph.outputs
        return codes if is_taken or name in self.graph.constants else name

    def _is_only_quantized(self, value: str) -> bool:
        is_float_so_far = self.values.get(value) == value and value not in self.codes
        is_end = value in self.graph.outputs or value in self.graph.inputs
        return is_float_so_far and not is_end and len(self.wiring.readers(value)) == 1

    def _rename(self, value: str, name: str) -> None:
        if name != value:
            del self.values[value]
            self._names[value] = name


def _in_order(nodes: list[Node]) -> list[Node]:
    """The file's order, except that no node comes before one whose output it reads."""
    makers = {value: at for at, node in enumerate(nodes) for value in node.outputs if value}
    awaited = [{makers[value] for value in node.inputs if value in makers} for node in nodes]
    waiting = defaultdict(list)
    for at, earlier in enumerate(awaited):
        for maker in earlier:
            waiting[maker].append(at)
    ready, ordered = [at for at, earlier in enumerate(awaited) if not earlier], []
    while ready:
        ordered.append(nodes[done := heapq.heappop(ready)])
        for at in waiting[done]:
            awaited[at].remove(done)
            if not awaited[at]:
                heapq.heappush(ready, at)
    return ordered
