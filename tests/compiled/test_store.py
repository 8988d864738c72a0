"""The cache on disk."""

import os

from tffrun.engines.compiled.store import Store


def fetch(store, key):
    """Returns whether the entry had to be made."""
    made = []
    store.fetch(key, lambda: made.append(1) or os.urandom(1000))
    return bool(made)


def test_entries_used_least_recently_make_room(tmp_path):
    store = Store(tmp_path, 2500)
    (tmp_path / "notes.txt").write_text("Not the store's.")

    for key in "ab":
        fetch(store, key)
    for file in tmp_path.iterdir():
        os.utime(file, (0, 0))
    made = [fetch(store, key) for key in "acab"]

    assert made == [False, True, False, True]
    assert len(list(tmp_path.iterdir())) == 3


def test_damaged_entry_is_made_again(tmp_path):
    store = Store(tmp_path, 2500)
    fetch(store, "a")
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])

    assert [fetch(store, "a"), fetch(store, "a")] == [True, False]


def test_folder_that_cannot_be_made_or_trusted_is_done_without(tmp_path, caplog):
    (tmp_path / "file").touch()
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)

    for name in ("file/below", "open"):
        store = Store(tmp_path / name, 2500)
        assert fetch(store, "a") and fetch(store, "a")

    assert len(caplog.messages) == 2
    assert all("--compile_cache" in each for each in caplog.messages)
    assert not list((tmp_path / "open").iterdir())
