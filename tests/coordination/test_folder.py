"""What a served folder holds when its process dies at an awkward moment."""

import os
import shutil

import pytest

from funnel_bo.coordination import folder as module
from funnel_bo.coordination.folder import CoordinatorFolder

from witnesses import compositions


def tell(folder, seed, **more):
    return folder.tell(descriptor=compositions(1, seed=seed)[0].tolist(), energy=float(seed), **more)


def after_death(folder, **settings):
    """The files as they are now, opened by another."""
    copy = folder.path.with_name(f"copy-{len(list(folder.path.parent.iterdir()))}")
    return CoordinatorFolder(shutil.copytree(folder.path, copy), settings)


def test_every_landing_is_there_once_across_snapshots(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_LEAST_JOURNAL_BYTES", 0)
    folder = CoordinatorFolder(tmp_path / "a", {})
    for seed in range(25):
        tell(folder, seed)
        assert [landing.visits for landing in after_death(folder).coordinator.landings] == [1] * (seed + 1)
    (journal,) = folder.path.glob("journal-*")
    assert journal.name != "journal-1.jsonl"


def test_a_torn_last_line_is_passed_over_and_a_damaged_one_is_named(tmp_path):
    folder = CoordinatorFolder(tmp_path / "a", {})
    tell(folder, 0)
    journal = folder.path / "journal-1.jsonl"
    journal.write_text(journal.read_text() + '{"told":{"descri')
    assert len(after_death(folder).coordinator) == 1
    journal.write_text(journal.read_text() + "\n")
    with pytest.raises(ValueError, match="line 3, is damaged"):
        after_death(folder)


def test_a_tell_that_met_a_full_disk_is_kept_when_it_is_repeated(tmp_path, monkeypatch):
    folder = CoordinatorFolder(tmp_path / "a", {})
    write = os.pwrite
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr(os, "pwrite", lambda file, line, at: write(file, line[:40], at))
        tell(folder, 0, key="k")
    tell(folder, 0, key="k")
    assert after_death(folder).coordinator.best.visits == folder.coordinator.best.visits == 1


def test_tickets_expire_while_the_server_is_down(tmp_path):
    folder = CoordinatorFolder(tmp_path / "a", {})
    folder.ask([("a", [1, 2])])
    assert after_death(folder).coordinator.pending and not after_death(folder, ticket_lifetime=1e-6).coordinator.pending


def test_a_folder_has_one_server_and_one_set_of_settings(tmp_path):
    folder = CoordinatorFolder(tmp_path / "a", {"metric": "euclidean"})
    with pytest.raises(ValueError, match="another server"):
        CoordinatorFolder(folder.path, {})
    folder.close()
    with pytest.raises(ValueError, match="started with metric euclidean, not hellinger"):
        CoordinatorFolder(folder.path, {"metric": "hellinger"})
    assert CoordinatorFolder(folder.path, {}).tell(descriptor=[-1.0], energy=0.0)


def test_only_automatic_tables_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MAX_TABLES", 2)
    folder = CoordinatorFolder(tmp_path / "a", {})
    for name in ("mine", "auto-1", "other", "mine"):
        folder.put_table(name, [(name, [1, 2])])
    with pytest.raises(ValueError, match="at most 2 tables"):
        folder.put_table("third", [(0, [1, 2])])
    with pytest.raises(LookupError, match="no table"):
        folder.table("auto-1")
    assert folder.table("other").sources == ["other"]
