"""A guarded worker and its audit log, as drivers meet them."""

import functools
import json
import re
import socket
import types

import grpc
import numpy as np
import portpicker
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tffrun
from tests.computations import (
    INTEGERS,
    at_clients,
    integers,
    on_each_client,
    total,
    type_of,
)
from tests.test_remote_executor import remote_context
from tffrun.plan.blob import Blob
from tffrun.records.labelling import Labelling
from tffrun.records.selection import Selection
from tffrun.transport import framing, service, version
from tffrun.transport import protocol_pb2 as pb

TOKEN = "a token of the guard's tests"
NOTES = ["common word"] * 5 + ["private private private private private word"]


@pytest.fixture(scope="module")
def site(start_lasting_worker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    rows = [f"{'ab'[x % 2]},{x},{note},yes" for x, note in enumerate(NOTES)]
    (folder / "rows.csv").write_text("\n".join(["who,x,note,label", *rows]))
    (folder / "logs").mkdir()
    log = folder / "logs" / "audit.jsonl"
    flags = f"--data={folder}/rows.csv", "--client_column=who"
    worker = start_lasting_worker(
        *flags, f"--audit_log={log}", env={"TFFRUN_TOKEN": TOKEN}
    )

    def lines():
        return list(map(json.loads, log.read_text().splitlines()))

    return types.SimpleNamespace(worker=worker, flags=flags, log=log, lines=lines)


@pytest.fixture
def data(site):
    options = {"token": TOKEN, "simulate_secure_sums": True}
    with tffrun.connect(site.worker.address, **options) as cluster:
        yield cluster.client_data()


@pytest.fixture
def put(site):
    with tffrun.connect(site.worker.address, token=TOKEN) as cluster:
        yield functools.partial(cluster.holders().ask, site.worker.address)


def handles(data):
    return list(map(data.create_tf_dataset_for_client, data.client_ids))


def summed(body, datasets):
    at_client = tff.tensorflow.computation(body, type_of(datasets[0]))
    return tff.federated_computation(
        lambda each: tff.federated_sum(tff.federated_map(at_client, each)),
        at_clients(type_of(datasets[0])),
    )(datasets)


def sum_of_x(records):
    return records.reduce(np.float64(0), lambda so_far, record: so_far + record["x"])


def first_note(records):
    return records.take(1).get_single_element()["note"]


def test_a_total_leaves_and_is_logged(site, data):
    assert summed(sum_of_x, handles(data)) == 15

    line = site.lines()[-1]
    assert re.fullmatch("[0-9a-f]{64}", line.pop("digest"))
    assert line.pop("caller").startswith("127.0.0.1:")
    assert line.pop("time").endswith("+00:00")
    assert 8 < line.pop("bytes") < 500
    assert line.pop("purpose").startswith("Runs a graph on all records.")
    assert line == {
        "claimed_name": socket.gethostname(),
        **dict.fromkeys(
            ["caller_name", "claimed_run", "claimed_round", "claimed_purpose"]
        ),
        "call": "Run",
        "clients": 2,
        "records": 6,
        "masked": False,
        "outcome": "ok",
        "reason": None,
    }


def test_no_own_result_and_no_text_leaves(site, data):
    kind = type_of(handles(data)[0])
    note = tff.tensorflow.computation(first_note, kind)
    join = tff.tensorflow.computation(lambda a, b: a + b, np.str_, np.str_)
    same = tff.tensorflow.computation(lambda a: a, np.str_)
    joined = tff.federated_computation(
        lambda each: tff.federated_aggregate(
            tff.federated_map(note, each), "", join, join, same
        ),
        at_clients(kind),
    )

    with pytest.raises(tffrun.Error, match="would return each client's own result"):
        on_each_client(tff.tensorflow.computation(sum_of_x, kind))(handles(data))
    with pytest.raises(tffrun.Error, match="would return text"):
        joined(handles(data))
    for line in site.lines()[-2:]:
        assert (line["outcome"], line["reason"]) == ("refused", "result")
        assert line["records"] == 0


def test_a_sample_of_the_clients_results_is_no_total(site, data):
    kind = type_of(handles(data)[0])
    own = tff.tensorflow.computation(sum_of_x, kind)
    sample = tff.federated_computation(
        lambda each: tff.aggregators.federated_sample(tff.federated_map(own, each)),
        at_clients(kind),
    )

    with pytest.raises(tffrun.Error, match="a list that grows with each client's"):
        sample(handles(data))
    assert site.lines()[-1]["reason"] == "result"


def test_stock_aggregates_of_arrays_keep_their_shape(data):
    kind = type_of(handles(data)[0])
    own = tff.tensorflow.computation(lambda d: tf.fill([2], sum_of_x(d)), kind)
    whole = tff.tensorflow.computation(lambda x: tf.cast(x, tf.int32))

    @tff.federated_computation(at_clients(kind))
    def aggregates(each):
        pairs = tff.federated_map(own, each)
        secure = tff.federated_secure_sum(tff.federated_map(whole, pairs), 99)
        return tff.federated_mean(pairs), tff.federated_max(pairs), secure

    assert np.array(aggregates(handles(data))).tolist() == [[7.5] * 2, [9, 9], [15, 15]]


def test_an_error_that_quotes_a_value_stays_at_the_site(site, data):
    with pytest.raises(tffrun.Error, match="only in its own log") as raised:
        summed(lambda d: tf.strings.to_number(first_note(d)), handles(data))

    assert "common word" in site.worker.log()
    assert "common" not in str(raised.value) + site.log.read_text()
    assert site.lines()[-1]["outcome"] == "failed"


def test_no_file_is_touched_by_a_pass_its_preprocessing_or_a_dataset(data, tmp_path):
    file = tmp_path / "note"

    def write(record):
        with tf.control_dependencies([tf.io.write_file(str(file), record["note"])]):
            return {"x": tf.identity(record["x"])}

    with pytest.raises(tffrun.Error, match="WriteFile reads or writes files"):
        summed(lambda d: sum_of_x(d.map(write)), handles(data))
    with pytest.raises(tffrun.Error, match="WriteFile reads or writes files"):
        summed(sum_of_x, handles(data.preprocess(lambda d: d.map(write))))
    with pytest.raises(tffrun.Error, match=r"CacheDataset\w* reads or writes files"):
        summed(total, [integers(1).cache(str(file))])
    assert not list(tmp_path.iterdir())


def test_the_drivers_own_data_is_served_as_ever(data):
    each = on_each_client(tff.tensorflow.computation(total, INTEGERS))
    assert each([integers(1, 2).cache().shuffle(2), integers(4)]) == [3, 4]


def test_a_word_counts_once_for_each_record_and_a_rare_label_is_refused(site, put):
    def ask(label="label", fraction=0, held_out=False, **question):
        chosen = Selection(
            ["label", "note"], Labelling([label]), "by_id", fraction, 0, held_out
        )
        answer = put(str(chosen), json.dumps(question))
        ((name, rare),) = answer["rare"].items()
        return dict(answer["statistics"]["counts"].get(name, ())), rare

    assert ask(counted=["note"]) == ({"common word": 5}, 1)
    assert ask(tokenized=["note"], unit="words") == ({"common": 5, "word": 6}, 1)
    assert ask(counted=["note"], fraction=0.5)[0] == {}  # Too few are left to train on.
    assert ask(counted=["label"]) == ({"yes": 6}, 0)
    assert ask(counted=["label"], held_out=True) == ({"yes": 0}, 0)
    with pytest.raises(tffrun.Error, match="fewer than --min_count=5") as raised:
        ask("note", counted=["note"], held_out=True)
    assert "private" not in str(raised.value) + site.log.read_text()
    assert site.lines()[-1]["reason"] == "rare_label"


def test_a_question_that_goes_wrong_is_logged_as_failed(site, put):
    with pytest.raises(tffrun.Error, match="cannot be answered"):
        put(str(Selection(["absent"], Labelling(["label"]), "by_id", 0, 0)))

    assert (site.lines()[-1]["outcome"], site.lines()[-1]["reason"]) == ("failed", None)


def test_a_blob_is_asked_for_again_unless_the_same_driver_sent_it(site):
    blob = Blob(b"another driver's data")
    metadata = [version.header()]

    def is_asked_for(driver):
        graph = {"digest": blob.digest, "size": len(blob)}
        shard = pb.Shard(work={"graph": graph}, driver=driver)
        with tffrun.channel(site.worker.address, token=TOKEN) as channel:
            run = channel.stream_stream(service.RUN)
            replies = run(framing.chunks(shard, [blob]), metadata=metadata)
            chunks = []
            with pytest.raises(grpc.RpcError, match="cannot check a graph"):
                chunks.extend(replies)
        return blob.digest in b"".join(chunks)

    drivers = b"one", b"one", b"two", b"", b""
    assert list(map(is_asked_for, drivers)) == [True, False, True, True, True]


def test_a_wrong_token_is_logged_and_no_token_is(site):
    with pytest.raises(tffrun.Error, match="tokens differ"):
        tffrun.connect(site.worker.address, token="a guess at the token")

    assert (site.lines()[-1]["call"], site.lines()[-1]["outcome"]) == (
        "Knock",
        "refused",
    )
    assert "guess" not in site.log.read_text() and TOKEN not in site.log.read_text()


def test_no_call_is_answered_while_the_log_cannot_be_written(site, data):
    folder = site.log.parent
    moved = folder.rename(folder.with_name("moved"))
    try:
        with pytest.raises(tffrun.Error, match="cannot write its audit log"):
            summed(sum_of_x, handles(data))
    finally:
        moved.rename(folder)
    assert summed(sum_of_x, handles(data)) == 15


def test_tffs_own_service_is_guarded_too(start_worker, tmp_path):
    file, log = tmp_path / "file", tmp_path / "audit.jsonl"
    file.write_text("of the site")
    worker = start_worker("--guarded", f"--audit_log={log}")
    read = tff.tensorflow.computation(lambda path: tf.io.read_file(path), np.str_)
    lines = tf.data.TextLineDataset(str(file))

    with remote_context(grpc.insecure_channel(worker.address)):
        assert summed(total, [integers(1, 2), integers(4)]) == 7
        for call in (
            lambda: read(str(file)),
            lambda: on_each_client(read)([str(file)]),
            lambda: summed(lambda d: d.reduce(0, lambda n, _: n + 1), [lines]),
        ):
            with pytest.raises(grpc.RpcError, match="reads or writes files"):
                call()
    assert log.read_text().count('"reason": "op"') >= 3


def test_only_what_is_approved_reads_the_records(site, data, start_worker, tmp_path):
    def doubled(data, factor=2):
        return handles(
            data.preprocess(lambda d: d.map(lambda r: {"x": factor * r["x"]}))
        )

    assert summed(sum_of_x, doubled(data)) == 30
    (tmp_path / "approved").write_text(site.lines()[-1]["digest"])
    log, free_port = tmp_path / "audit.jsonl", portpicker.pick_unused_port()
    flags = *site.flags, f"--approved={tmp_path}/approved", f"--audit_log={log}"
    start_worker(*flags, f"--connect=127.0.0.1:{free_port}", "--name=north")

    with tffrun.listen(f"127.0.0.1:{free_port}", workers=1) as cluster:
        held = cluster.client_data()
        assert summed(sum_of_x, doubled(held)) == 30
        with pytest.raises(tffrun.Error, match="over fewer than --min_count=5"):
            summed(sum_of_x, doubled(held)[:1])
        assert summed(total, [integers(1, 2)]) == 3
        with pytest.raises(tffrun.Error, match="has not approved") as raised:
            summed(sum_of_x, doubled(held, 3))
        line = json.loads(log.read_text().splitlines()[-1])
        assert line["digest"] in str(raised.value)
        assert line["reason"] == "approval"
        with pytest.raises(tffrun.Error, match="has not approved"):
            cluster.holders().ask("north")
