"""Puts all of a client's rows, or batches, through its maps."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.builder import Builder
from tffrun.graphs.ir.library import Library, to_graph
from tffrun.graphs.rewrites import inlining
from tffrun.graphs.rows import in_numpy
from tffrun.plan.blob import Blob

_BYTES_OF_A_TEXT = 64  # A guess.


@dataclasses.dataclass(frozen=True, eq=False)
class Maps:
    """Several maps in a row, as one function.

    Attributes:
        function: Takes an element's tensors, then the `captured` ones.
        rows: The shape of a row of each result.
    """

    function: GraphDef
    captured: int
    rows: tuple[tuple[int, ...], ...]
    on_batches: bool

    @classmethod
    def of(
        cls, maps: Sequence[NodeDef], library: Library, *, on_batches: bool
    ) -> "Maps":
        builder, done = Builder(library), list[str]()
        functions = [library[node.attr["f"].func.name] for node in maps]
        captures = [node.attr["Targuments"].list.type for node in maps]
        taken = functions[0].signature.input_arg
        element: Sequence[str] = [
            builder.argument(each.type)
            for each in taken[: len(taken) - len(captures[0])]
        ]
        for function, dtypes in zip(functions, captures, strict=True):
            body = inlining.inline_scope(to_graph(function), library)
            call = builder.inline(body, [*element, *map(builder.argument, dtypes)])
            element, done = call.outputs, [*done, call.done]
        shapes = maps[-1].attr["output_shapes"].list.shape
        rows = tuple(tuple(d.size for d in s.dim[on_batches:]) for s in shapes)
        count = sum(map(len, captures))
        return cls(builder.finish(element, done), count, rows, on_batches)

    @functools.cached_property
    def bytes_a_row(self) -> int:
        dtypes = (tf.as_dtype(r.attr["T"].type) for r in nodes.results(self.function))
        return sum(
            math.prod(shape) * (_BYTES_OF_A_TEXT if dtype is tf.string else dtype.size)
            for dtype, shape in zip(dtypes, self.rows, strict=True)
        )

    @functools.cached_property
    def on_columns(self) -> in_numpy.Function | None:
        """Maps all rows at once, if NumPy can."""
        columns = len(nodes.arguments(self.function)) - self.captured
        return in_numpy.translate(self.function, columns)

    @functools.cached_property
    def looped(self) -> Blob:
        """A graph that takes each element's bounds, and then the arguments.

        The bounds have the shape (elements, 2, 1). For each result it gives the rows of
        all the elements, and how many each element has.
        """
        library = Library(self.function.library.function)
        taken = [node.attr["T"].type for node in nodes.arguments(self.function)]
        given = [node.attr["T"].type for node in nodes.results(self.function)]
        # The loop carries a count, the bounds, the arguments and the results' lists.
        dtypes = [tf.int32, tf.int64, *taken, *[tf.variant] * len(given)]

        test = Builder(library)
        count, bounds, *_ = map(test.argument, dtypes)
        double = test.op("AddV2", [count, count], T=tf.int32)
        more = test.op(
            "Less", [double, test.op("Size", [bounds], T=tf.int64)], T=tf.int32
        )

        builder = Builder(library)
        inputs = [builder.constant(0, tf.int32)]
        inputs += map(builder.argument, dtypes[1 : -len(given)])
        shapes = [builder.constant([-1, *row], tf.int32) for row in self.rows]
        no_limit = builder.constant(-1, tf.int32)
        inputs += (
            builder.op(
                "EmptyTensorList", [s, no_limit], element_dtype=d, shape_type=tf.int32
            )
            for s, d in zip(shapes, given, strict=True)
        )
        loop = builder.op(
            "While",
            inputs,
            T=dtypes,
            cond=library.add(test.finish([more])),
            body=library.add(self._turn(Builder(library), dtypes)),
            parallel_iterations=1,
        )
        results, unknown = [], builder.constant([], tf.int64)
        for at, (shape, dtype) in enumerate(
            zip(shapes, given, strict=True), len(taken)
        ):
            joined = builder.op(
                "TensorListConcatV2",
                [f"{loop}:{at + 2}", shape, unknown],
                element_dtype=dtype,
                shape_type=tf.int32,
            )
            results += [joined, f"{joined}:1"]
        return Blob(
            builder.finish(results, [loop]).SerializeToString(deterministic=True)
        )

    def _turn(self, body: Builder, dtypes: Sequence[tf.DType | int]) -> GraphDef:
        count, bounds, *carried = map(body.argument, dtypes)
        arguments, lists = carried[: -len(self.rows)], carried[-len(self.rows) :]
        own = body.op("Gather", [bounds, count], Tparams=tf.int64, Tindices=tf.int32)
        ends = body.op("Unpack", [own], num=2, T=tf.int64)
        columns = len(arguments) - self.captured
        element = [
            body.op(
                "StridedSlice",
                [column, ends, f"{ends}:1", body.constant([1], tf.int64)],
                T=body.dtype(column),
                Index=tf.int64,
                shrink_axis_mask=int(not self.on_batches),
            )
            for column in arguments[:columns]
        ]
        call = body.inline(self.function, [*element, *arguments[columns:]])
        longer = []
        for items, tensor in zip(lists, call.outputs, strict=True):
            dtype = body.dtype(tensor)
            if not self.on_batches:
                tensor = body.op("Pack", [tensor], N=1, T=dtype)
            longer.append(
                body.op("TensorListPushBack", [items, tensor], element_dtype=dtype)
            )
        count = body.op("AddV2", [count, body.constant(1, tf.int32)], T=tf.int32)
        return body.finish([count, bounds, *arguments, *longer], [call.done])
