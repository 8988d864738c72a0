"""The graphs of TFF's sequence operators.

A *function* here is a closed graph that takes its parameters, then what it captured.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun.compiler.flow import Spec
from tffrun.graphs.ir.builder import Builder


def slices(spec: Spec) -> GraphDef:
    """Takes a vector, and gives the dataset of its items."""
    builder = Builder()
    dataset = builder.op(
        "TensorSliceDataset",
        [builder.argument(spec.dtype)],
        Toutput_types=[spec.dtype],
        output_shapes=[()],
    )
    return builder.finish([dataset])


def mapping(
    function: GraphDef, captured: Sequence[Spec], element: Sequence[Spec]
) -> GraphDef:
    """Takes a dataset and the captured values, and gives the mapped dataset."""
    builder = Builder()
    builder.library.include(function.library.function)
    dataset = builder.op(
        "MapDataset",
        [builder.argument(tf.variant), *(builder.argument(s.dtype) for s in captured)],
        f=builder.library.add(function),
        Targuments=[spec.dtype for spec in captured],
        output_types=[spec.dtype for spec in element],
        output_shapes=[spec.shape for spec in element],
        preserve_cardinality=True,
    )
    return builder.finish([dataset])


def reduction(
    function: GraphDef, captured: Sequence[Spec], state: Sequence[Spec]
) -> GraphDef:
    """Takes a dataset, a first state and the captured values; gives the last state."""
    builder = Builder()
    builder.library.include(function.library.function)
    dtypes = [tf.variant, *(spec.dtype for spec in [*state, *captured])]
    reduce = builder.op(
        "ReduceDataset",
        [builder.argument(dtype) for dtype in dtypes],
        f=builder.library.add(function),
        Tstate=[spec.dtype for spec in state],
        Targuments=[spec.dtype for spec in captured],
        output_types=[spec.dtype for spec in state],
        output_shapes=[spec.shape for spec in state],
    )
    return builder.finish(f"{reduce}:{port}" for port in range(len(state)))


def zeros(specs: Sequence[Spec]) -> GraphDef:
    """Gives zeros. An unknown dimension gets size 1, which broadcasts in a sum."""
    builder = Builder()
    shapes = [[1 if size is None else size for size in s.shape or ()] for s in specs]
    return builder.finish(
        builder.constant(np.zeros(shape, spec.dtype.as_numpy_dtype), spec.dtype)
        for spec, shape in zip(specs, shapes, strict=True)
    )


def addition(specs: Sequence[Spec]) -> GraphDef:
    """Takes two lists of tensors, and gives their sums."""
    builder = Builder()
    left, right = ([builder.argument(spec.dtype) for spec in specs] for _ in range(2))
    pairs = zip(left, right, specs, strict=True)
    return builder.finish(builder.op("AddV2", [a, b], T=s.dtype) for a, b, s in pairs)
