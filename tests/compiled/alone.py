"""Compiles plain TensorFlow functions as the engine would, without a worker."""

import jax
import numpy as np
import tensorflow as tf

from tffrun.engines.compiled import compiler, lowering, mapping, placing
from tffrun.engines.compiled.hlo import Array
from tffrun.graphs.ir.library import Library, to_graph
from tffrun.graphs.staging import obstacles
from tffrun.plan.blob import Blob


def traced(function, types):
    """Returns the closed graph of a function, for arguments of these types."""
    specs = [tf.TensorSpec(each.dims, each.dtype) for each in types]
    concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    library = Library(concrete.graph.as_graph_def().library.function)
    return library.close(to_graph(concrete.function_def))


def obstacle(graph):
    library = Library(graph.library.function)
    return next(filter(None, (obstacles.of_node(n, library) for n in graph.node)), "")


def lowered(function, types):
    graph = traced(function, types)
    assert not obstacle(graph)
    return lowering.lower(Blob(graph.SerializeToString()), types)


def on_each_row(cases, *, on_cpu=True):
    """Runs each (function, arguments) with a client for each row of its arguments.

    All are compiled at once, which is far quicker than one by one.

    Returns:
        For each case, the results, and whether each row's are sound.
    """
    functions = []
    for function, arguments in cases:
        types = [Array(x.dtype.name, x.shape[1:]) for x in arguments]
        lanes = mapping.Lanes(len(arguments[0]), is_vectorised=True, on_cpu=on_cpu)
        functions.append((lowered(function, types), lanes))

    def together(hidden_zero, all_arguments):
        return [
            mapping.each(
                mapping.Body(*function, hidden_zero),
                function[1].width,
                each,
                is_own=[True] * len(each),
            )
            for function, each in zip(functions, all_arguments, strict=True)
        ]

    placing.find([], 0)
    with compiler.wide_types():
        jitted = jax.jit(together, compiler_options=compiler.options(on_cpu=on_cpu))
        return jax.tree.map(
            np.asarray, jitted(np.float32(0), [list(each) for _, each in cases])
        )
