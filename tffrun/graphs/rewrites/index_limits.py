"""The table of the indices that a CPU's kernels refuse, and a GPU's pass over.

Other ops with indices either raise on a GPU too, or accept any index on a CPU too.
"""

import dataclasses
import functools
import re

from tensorflow.core.framework.node_def_pb2 import NodeDef


@dataclasses.dataclass(frozen=True)
class Axis:
    """The length of an axis of an input, which may be a variable.

    Attributes:
        axis: A number, or the name of the input or attribute that holds it.
        is_inclusive: Whether the length itself is in range.
    """

    of: str
    axis: int | str = 0
    is_inclusive: bool = False


@dataclasses.dataclass(frozen=True)
class Number:
    """The value of a scalar input or of an attribute."""

    name: str


@dataclasses.dataclass(frozen=True)
class ShapeOf:
    """The shape of an input, for indices whose last axis holds coordinates."""

    of: str


@dataclasses.dataclass(frozen=True)
class Shape:
    """The value of an input that is a shape, for such indices too.

    Attributes:
        is_whole: Whether an index always has a coordinate for every axis.
    """

    name: str
    is_whole: bool = False


@dataclasses.dataclass(frozen=True)
class Rule:
    """The values of the input `indices` must be below any `limit`."""

    indices: str
    limit: Axis | Number | ShapeOf | Shape | None
    may_be_negative: bool = False


_UPDATE = "(Update|Add|Sub|Mul|Div|Min|Max)"
_SPARSE_SEGMENT = "SparseSegment(Sum|Mean|SqrtN)"
_RULES = {
    "SparseSoftmaxCrossEntropyWithLogits": [Rule("labels", Axis("features", 1))],
    "Gather": [Rule("indices", Axis("params"))],
    "GatherV2": [Rule("indices", Axis("params", "axis"))],
    "GatherNd": [Rule("indices", ShapeOf("params"))],
    "ResourceGather": [Rule("indices", Axis("resource", "batch_dims"))],
    "ResourceGatherNd": [Rule("indices", ShapeOf("resource"))],
    "ScatterNd": [Rule("indices", Shape("shape"))],
    "ScatterNdNonAliasingAdd": [Rule("indices", ShapeOf("input"))],
    f"TensorScatter{_UPDATE}": [Rule("indices", ShapeOf("tensor"))],
    f"ResourceScatter{_UPDATE}": [Rule("indices", Axis("resource"))],
    f"ResourceScatterNd{_UPDATE}": [Rule("indices", ShapeOf("ref"))],
    r"ResourceSparseApply\w+": [Rule("indices", Axis("var"))],
    "Segment(Sum|Mean|Prod|Min|Max)": [Rule("segment_ids", None)],
    "UnsortedSegment(Sum|Prod|Min|Max)": [
        Rule("segment_ids", Number("num_segments"), may_be_negative=True)
    ],
    _SPARSE_SEGMENT: [Rule("indices", Axis("data")), Rule("segment_ids", None)],
    f"{_SPARSE_SEGMENT}WithNumSegments": [
        Rule("indices", Axis("data")),
        Rule("segment_ids", Number("num_segments")),
    ],
    f"{_SPARSE_SEGMENT}Grad": [
        Rule("indices", Number("output_dim0")),
        Rule("segment_ids", Axis("grad")),
    ],
    f"{_SPARSE_SEGMENT}GradV2": [
        Rule("indices", Number("dense_output_dim0")),
        Rule("segment_ids", Axis("grad")),
    ],
    "SparseTensorDenseMatMul": [Rule("a_indices", Shape("a_shape", is_whole=True))],
    "SparseToDense": [Rule("sparse_indices", Shape("output_shape", is_whole=True))],
    "DynamicPartition": [Rule("partitions", Number("num_partitions"))],
    "Bincount": [Rule("arr", None)],
    "DenseBincount": [Rule("input", None)],
    "ReverseSequence": [
        Rule("seq_lengths", Axis("input", "seq_dim", is_inclusive=True))
    ],
}


def rules_for(node: NodeDef) -> list[Rule]:
    policy = node.attr.get("bad_indices_policy")
    return [] if policy and policy.s == b"IGNORE" else _listed(node.op)


@functools.cache
def _listed(op: str) -> list[Rule]:
    return next((rules for ops, rules in _RULES.items() if re.fullmatch(ops, op)), [])
