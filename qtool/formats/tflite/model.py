"""What is known of a TFLite model once its tables are read."""

from dataclasses import dataclass, field
from typing import NamedTuple

from qtool.arrays import Array
from qtool.formats.graphs import Constant
from qtool.kernels.operands import Shape


class Quantization(NamedTuple):
    scale: Array
    zero_point: Array  # may be empty
    axis: int
    block_shape: Shape | None = None  # if the parameters are per block, and not along `axis`


class Weight(NamedTuple):
    """A constant. `parts` are its names in `Contents.arrays`: its own, then its parameters'."""

    constant: Constant
    quantization: Quantization | None
    parts: list[str]


class GraphTensor(NamedTuple):
    """A tensor of a subgraph. A constant has its name in `TfliteModel.weights`."""

    name: str
    element: str
    is_constant: bool
    shape: Shape = ()
    varying: Shape = ()  # the axes that an input may have of any length
    quantization: Quantization | None = None


class Operator(NamedTuple):
    op: str  # as the schema spells it, or a custom operator's own name
    is_custom: bool
    inputs: Shape  # positions among the subgraph's values; -1 for one that is left out
    outputs: Shape


class Subgraph(NamedTuple):
    values: dict[int, GraphTensor]
    operators: list[Operator]
    inputs: Shape
    outputs: Shape


@dataclass
class TfliteModel:
    """A file's `Contents.facts`. The first subgraph is the main one."""

    weights: dict[str, Weight] = field(default_factory=dict)
    subgraphs: list[Subgraph] = field(default_factory=list)
    #: Constants that hold the scales or zero points of others' blocks.
    parameters: set[str] = field(default_factory=set)
