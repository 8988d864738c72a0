"""The benchmark that takes the compiled engine to a machine with no TensorFlow."""

import dataclasses
import gzip
import pickle

from benchmarks.replay import record, run


def test_recording_runs_and_a_wrong_answer_is_noticed(tmp_path, capsys):
    file = tmp_path / "recording"
    record.write(file, ["logreg"], data=None)
    (recording,) = pickle.loads(gzip.decompress(file.read_bytes())).values()
    wrong = dataclasses.replace(recording, answer=[2 * x for x in recording.answer])

    assert run.report(file, None, [3], rounds=1) == 0
    assert "| logreg |" in capsys.readouterr().out
    file.write_bytes(gzip.compress(pickle.dumps({"logreg": wrong})))
    assert run.report(file, None, [], rounds=1) == 1
