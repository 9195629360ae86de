import numpy as np
import pytest

from funnel_bo._support import storage

THING = storage.Format("thing")
THIRD = storage.Format("thing", (lambda old: {"b": old["a"]}, lambda old: {"c": 2 * old["b"]}))


def test_damage_anywhere_is_named_or_harmless(tmp_path):
    path = tmp_path / "file"
    storage.save(path, THING, {"values": np.arange(5.0)})
    whole = path.read_bytes()
    refused = 0
    for position in range(len(whole)):
        for damaged in (
            whole[:position],
            whole[:position] + bytes([whole[position] ^ 0x41]) + whole[position + 1 :],
        ):
            path.write_bytes(damaged)
            try:
                assert storage.load(path, THING)["values"].tolist() == [0, 1, 2, 3, 4]
            except ValueError as error:
                assert "damaged" in str(error)
                refused += 1
    assert refused > len(whole)


def test_other_kinds_and_later_versions_are_refused(tmp_path):
    storage.save(tmp_path / "file", THIRD, {})
    with pytest.raises(ValueError, match="holds a thing, not a model"):
        storage.load(tmp_path / "file", storage.Format("model"))
    with pytest.raises(ValueError, match="format version 3"):
        storage.load(tmp_path / "file", THING)


def test_an_old_file_goes_through_each_later_migration(tmp_path):
    storage.save(tmp_path / "old", THING, {"a": 1})
    storage.save(tmp_path / "new", THIRD, {"c": 2})
    assert storage.load(tmp_path / "old", THIRD) == storage.load(tmp_path / "new", THIRD) == {"c": 2}


def test_a_failed_write_leaves_the_old_file_and_no_scratch(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), storage.replacing(path) as scratch:
        scratch.write_text("half")
        raise OSError("full")
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
