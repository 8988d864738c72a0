import json
import socket

import pytest

from tffrun import errors
from tffrun.launch import tf_config
from tffrun.launch.tf_config import Task

TWO_WORKERS = {"worker": ["a:8000", "b:8000"]}
HERE = "127.0.0.1"
ELSEWHERE = "192.0.2.1"  # Reserved for documentation, so no host can bind it.


def parse(cluster, **task):
    return tf_config.parse(json.dumps({"cluster": cluster, "task": task}))


@pytest.fixture
def hosts(monkeypatch):
    """Replaces name resolution with a table from names to lists of addresses."""
    table = {}

    def resolve(host, port, **_):
        if host not in table:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [
            (socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port))
            for address in table[host]
        ]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return table


def test_a_worker_finds_its_own_task_and_its_peers():
    config = parse({"chief": ["c:7000"], **TWO_WORKERS}, type="worker", index=1)

    assert config.task == Task("worker", 1, "b", 8000)
    assert config.task.name == "worker 1"
    assert [worker.address for worker in config.workers] == ["a:8000", "b:8000"]


@pytest.mark.parametrize("job", ["chief", "master"])
def test_the_chief_goes_by_either_name_and_needs_no_index(job):
    config = parse({job: ["c:7000"], **TWO_WORKERS}, type=job)

    assert config.chief == config.task == Task(job, 0, "c", 7000)


def test_a_driver_needs_no_task_and_no_chief():
    config = tf_config.parse(json.dumps({"cluster": TWO_WORKERS}))

    assert (config.task, config.chief, len(config.workers)) == (None, None, 2)


def test_other_jobs_are_tasks_but_not_workers():
    config = parse({"ps": ["p:1"], "worker": ["w:1"], "tuner": ["t:1"]}, type="tuner")

    assert [task.name for task in config.tasks] == ["ps 0", "worker 0", "tuner 0"]
    assert config.workers == (Task("worker", 0, "w", 1),)
    assert config.task == Task("tuner", 0, "t", 1)


def test_an_index_may_be_quoted():
    assert parse(TWO_WORKERS, type="worker", index="1").task.host == "b"


def test_an_ipv6_host_has_brackets_only_in_its_address():
    (worker,) = parse({"worker": ["[::1]:8000"]}).workers

    assert (worker.host, worker.address) == ("::1", "[::1]:8000")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("{'cluster': {}}", "not valid JSON.*line 1, column 2"),
        ("[]", "the whole value must be an object"),
        ('{"worker": ["a:1"]}', "cluster is missing. Its keys are worker"),
        ('{"cluster": {"ps": ["a:1"], "ps": ["b:1"]}}', "'ps' is given twice"),
        ('{"cluster": {"ps": ["a:1"]}, "task": "ps"}', "task must be an object"),
    ],
)
def test_a_bad_document_says_where(text, complaint):
    with pytest.raises(errors.Error, match=complaint):
        tf_config.parse(text)


@pytest.mark.parametrize(
    ("cluster", "complaint"),
    [
        (["a:1"], "cluster must be an object"),
        ({"worker": "a:1"}, "cluster.worker must be a list"),
        ({"worker": ["a:1", 8000]}, "cluster.worker[1] must be a string"),
        ({"worker": ["a:1", "b"]}, "cluster.worker[1] is wrong: 'b' has no port"),
        ({"evaluator": ["e:x"]}, "cluster.evaluator[0] is wrong: 'e:x' has a bad port"),
        ({"worker": ["a:1", "A:1"]}, "cluster.worker[1] repeats A:1"),
        ({"worker": ["[::1]:1", "[0::1]:1"]}, "cluster.worker[1] repeats"),
        ({"chief": ["a:1"], "worker": ["a:1"]}, "the address of cluster.chief[0]"),
        ({"chief": ["a:1"], "master": ["b:1"]}, "cluster.master[0] is a second chief"),
    ],
)
def test_a_bad_cluster_names_the_field(cluster, complaint):
    with pytest.raises(errors.Error) as raised:
        parse(cluster)

    assert complaint in str(raised.value)


@pytest.mark.parametrize(
    ("task", "complaint"),
    [
        ({"type": "worker", "index": 2}, "task.index is 2, .* from 0 to 1"),
        ({"type": "worker", "index": -1}, "task.index is -1"),
        ({"type": "worker", "index": True}, "task.index must be a whole number"),
        ({"type": "worker", "index": "$RANK"}, r'task.index .* is "\$RANK"'),
        ({"type": "worker"}, "task.index .* is missing"),
        ({"index": 0}, "task.type .* is missing"),
        ({"type": "workers", "index": 0}, "task.type is 'workers', .*: worker"),
    ],
)
def test_a_bad_task_names_the_field(task, complaint):
    with pytest.raises(errors.Error, match=complaint):
        parse(TWO_WORKERS, **task)


def test_the_environment_is_read(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": TWO_WORKERS}))
    assert len(tf_config.from_environment().workers) == 2

    monkeypatch.delenv("TF_CONFIG")
    assert tf_config.from_environment() is None


@pytest.mark.parametrize("text", ["", " \n", "{}"])
def test_an_empty_variable_counts_as_unset(monkeypatch, text):
    monkeypatch.setenv("TF_CONFIG", text)

    assert tf_config.from_environment() is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("localhost:1", ("localhost", 1)),
        (" gpu-1.example:65535 ", ("gpu-1.example", 65535)),
        ("127.0.0.1:8000", ("127.0.0.1", 8000)),
        ("[::1]:8000", ("::1", 8000)),
    ],
)
def test_an_address_splits_into_host_and_port(text, expected):
    assert tf_config.split_address(text) == expected


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("a", "no port.*a:8000"),
        ("a:", "no port.*a:8000"),
        ("[::1]", r"no port.*\[::1\]:8000"),
        (":8000", "no host"),
        ("a:0", "bad port"),
        ("a:65536", "bad port"),
        ("a:http", "bad port"),
        ("::1:8000", "for IPv6"),
        ("[a]:8000", "not an address"),
        ("grpc://a:8000", "not an address"),
        ("a:8000,b:8000", "not an address"),
    ],
)
def test_a_bad_address_says_what_is_wrong(text, complaint):
    with pytest.raises(errors.Error, match=complaint):
        tf_config.split_address(text)


def test_a_host_given_the_wrong_index_is_told_which_it_seems_to_be(hosts):
    hosts.update(a=[ELSEWHERE], b=[HERE])

    warning = tf_config.mismatch(parse(TWO_WORKERS, type="worker", index=0))

    assert warning.startswith(
        "TF_CONFIG says this is worker 0 (a:8000), "
        "but this host seems to be worker 1 (b:8000)."
    )


def test_every_task_of_this_host_is_offered():
    cluster = {"worker": [f"{ELSEWHERE}:1", "localhost:1", f"{HERE}:2"]}

    warning = tf_config.mismatch(parse(cluster, type="worker", index=0))

    assert "worker 1 (localhost:1) or worker 2 (127.0.0.1:2)" in warning


@pytest.mark.parametrize(
    "table",
    [
        pytest.param({"a": [HERE], "b": [ELSEWHERE]}, id="the right index"),
        pytest.param({"a": [HERE], "b": [HERE]}, id="two workers on one host"),
        pytest.param({"a": [ELSEWHERE, HERE], "b": [HERE]}, id="a second address"),
        pytest.param({"a": [ELSEWHERE], "b": [ELSEWHERE]}, id="behind NAT"),
        pytest.param({"b": [HERE]}, id="its own name does not resolve"),
        pytest.param({"a": [ELSEWHERE]}, id="the other name does not resolve"),
    ],
)
def test_there_is_no_warning_without_evidence(hosts, table):
    hosts.update(table)

    assert tf_config.mismatch(parse(TWO_WORKERS, type="worker", index=0)) is None


def test_a_process_without_a_task_gets_no_warning(hosts):
    hosts.update(a=[ELSEWHERE], b=[HERE])

    assert tf_config.mismatch(parse(TWO_WORKERS)) is None
