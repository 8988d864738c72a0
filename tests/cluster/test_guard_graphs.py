"""Which graphs a guarded worker runs, and what their digests cover."""

import re

import pytest
import tensorflow as tf
from jax.experimental import jax2tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from tffrun import errors
from tffrun.execution.cache import Cache
from tffrun.graphs import effects, importing
from tffrun.graphs.ir import nodes
from tffrun.plan.blob import Blob
from tffrun_worker.guard.rules import Forbidden, Rules
from tffrun_worker.guard.screen import Screen

Dataset = tf.data.Dataset
raw = tf.raw_ops


def traced(body):
    function = tf.function(body, autograph=False)
    return importing.close_function(function, tf.TensorSpec([], tf.string))


def blob(graph):
    return Blob(graph.SerializeToString())


def screened(graph):
    return GraphDef.FromString(Screen(Cache(2**24)).graph(blob(graph)).data)


def digest(graph):
    return Screen(Cache(2**24)).digest(blob(graph))


def in_a_dataset(body):
    return lambda x: Dataset.from_tensors(x).map(body).get_single_element()


def in_a_branch(body):
    return lambda x: tf.cond(x == "", lambda: tf.function(body)(x), lambda: x)


def after(op, x):
    with tf.control_dependencies([op]):
        return tf.identity(x)


def first(dataset):
    return dataset.take(1).get_single_element()


UNLISTED = {
    "ReadFile": tf.io.read_file,
    "WriteFile": lambda x: after(tf.io.write_file(x, x), x),
    "PrintV2": lambda x: after(tf.print(x), x),
    "Timestamp": lambda x: tf.as_string(tf.timestamp()),
    "Abort": lambda x: after(raw.Abort(), x),
    "ParseTensor": lambda x: tf.io.parse_tensor(x, tf.string),
    "Empty": lambda x: tf.as_string(raw.Empty(shape=[], dtype=tf.float32)),
    "XlaCallModule": lambda _: tf.as_string(
        jax2tf.convert(lambda x: x + 1, with_gradient=False)(tf.ones([]))
    ),
    "TextLineDataset": lambda x: first(tf.data.TextLineDataset(x)),
    "CacheDataset": lambda x: first(Dataset.from_tensors(x).cache(x)),
    "DatasetFromGraph": lambda x: first(
        tf.data.experimental.from_variant(
            raw.DatasetFromGraph(graph_def=x), tf.TensorSpec([], tf.string)
        )
    ),
    "DatasetToGraphV2": lambda x: raw.DatasetToGraphV2(
        input_dataset=tf.data.experimental.to_variant(Dataset.from_tensors(x))
    ),
}


@pytest.mark.parametrize("op", UNLISTED)
def test_an_op_off_the_list_is_named(op):
    with pytest.raises(Forbidden, match=f"the op {op}"):
        screened(traced(UNLISTED[op]))


@pytest.mark.parametrize("nest", [in_a_dataset, in_a_branch])
def test_an_op_is_found_in_a_nested_function(nest):
    assert screened(traced(nest(tf.strings.lower))).library.function
    with pytest.raises(Forbidden, match="ReadFile reads or writes files"):
        screened(traced(nest(tf.io.read_file)))


def test_a_graph_cannot_declare_an_op_harmless():
    graph = traced(UNLISTED["WriteFile"])
    for node in graph.node:
        node.attr[effects.CONSTANT].b = True
    assert not effects.of(graph).all
    with pytest.raises(Forbidden, match="WriteFile"):
        screened(graph)


def test_what_cannot_be_read_is_refused():
    unknown = traced(tf.strings.lower)
    next(n for n in unknown.node if n.op == "StringLower").op = "FromTheFuture"
    for each in (blob(unknown), Blob(b"\xff no graph")):
        with pytest.raises(Forbidden, match="cannot check a graph"):
            Screen(Cache(0)).graph(each)


def test_a_table_loses_the_name_that_another_graph_could_use():
    def lookup(x):
        table = raw.MutableHashTableV2(key_dtype=tf.string, value_dtype=tf.string)
        return raw.LookupTableFindV2(table_handle=table, keys=x, default_value="")

    def table_of(graph):
        return next(n for n in nodes.everywhere(graph) if "shared_name" in n.attr)

    graph = traced(lookup)
    table_of(graph).attr["shared_name"].s = b"theirs"
    assert table_of(screened(graph)).attr["shared_name"].s == b""


def scaled(factor, name=None, op=tf.multiply, scope="a"):
    def body(x):
        with tf.name_scope(scope):
            number = tf.strings.to_number(x)
            tf.debugging.assert_positive(number)
            return op(number, tf.constant(factor, name=name))

    return digest(traced(in_a_dataset(body)))


def test_a_digest_leaves_out_only_names_and_the_values_of_inputs():
    free = "tffrun_input"
    assert scaled(2.0) == scaled(2.0, "two", scope="layer_7")
    assert scaled([1.0, 2.0], free) == scaled([3.0, 4.0], free)
    others = [
        *(scaled(2.0), scaled(3.0), scaled(2.0, op=tf.add)),
        *(scaled(2.0, free), scaled([2.0], free), scaled(2.0, free, tf.add)),
    ]
    assert len(set(others)) == len(others)


def test_a_function_that_no_digest_covers_is_not_loaded():
    graph, stowaway = (traced(in_a_dataset(f)) for f in (tf.strings.lower, tf.identity))
    approved = digest(graph)
    graph.library.function.extend(stowaway.library.function)
    assert digest(graph) == approved
    assert len(screened(graph).library.function) == 1


def test_approved_file_is_read_as_people_save_it(tmp_path):
    file = tmp_path / "approved"
    file.write_text(f"\ufeff# study 7\r\n {'A' * 64} # training\r\n\r\n")
    assert Rules.of(True, str(file), 5).approved == {"a" * 64}
    with pytest.raises(errors.Error, match="no --noguarded"):
        Rules.of(False, str(file), 5)
    file.write_text("\n" + "a" * 63)
    with pytest.raises(errors.Error, match=re.escape(f"Line 2 of --approved={file}")):
        Rules.of(True, str(file), 5)
    with pytest.raises(errors.Error, match="Cannot read --approved"):
        Rules.of(True, str(tmp_path / "absent"), 5)
