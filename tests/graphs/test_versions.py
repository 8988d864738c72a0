"""A graph from a later TensorFlow is refused by name, and never run without a part."""

import pytest
import tensorflow as tf

import tffrun
from tffrun.graphs import importing, versions
from tffrun.graphs.ir import nodes


def traced_negation():
    graph = importing.close_function(tf.function(tf.negative), tf.TensorSpec([]))
    (negation,) = (node for node in nodes.everywhere(graph) if node.op == "Neg")
    return graph, negation


def test_an_unknown_option_is_refused():
    graph, negation = traced_negation()
    negation.attr["_a_note_for_the_runtime"].b = True
    versions.refuse_unknown_attributes(graph)

    negation.attr["saturate"].b = True

    with pytest.raises(tffrun.Error, match="no option 'saturate' for the op Neg"):
        versions.refuse_unknown_attributes(graph)


def test_an_unknown_op_is_refused():
    graph, negation = traced_negation()
    negation.op = "NegV9"

    with pytest.raises(tffrun.Error, match=f"{tf.__version__} has no op named 'NegV9'"):
        versions.refuse_unknown_attributes(graph)
