import os

import ase.io
import numpy as np
import pytest
from ase import Atoms

from funnel_bo.oracle.ledger import Ledger
from funnel_bo.potentials.calls import Call
from funnel_bo.structure import read_structures

TEMPLATE = Atoms("CuAu2", cell=[9, 9, 9], tags=[1, 2, 3], info={"charge": 1, "note": 'call=7 energy=1 "x"'})
ERROR = 'Error: C:\\in "energy=-9" 100% é'


def written(path, scale=1.0):
    rng = np.random.default_rng(0)
    ledger = Ledger(TEMPLATE, path)
    for number in range(1, 5):
        positions, gradient = scale * rng.normal(size=(2, 3, 3))
        answer = (np.nan, 0 * gradient, ERROR) if number == 2 else (scale * rng.normal(), gradient, "")
        ledger.append(Call(positions, *answer, number), was_slow=False)
    ledger.close()
    return ledger.calls


def facts(call):
    return call.number, repr(call.energy), call.error, call.positions.tolist(), call.gradient.tolist()


@pytest.mark.parametrize("scale", [1.0, 1e-21])
@pytest.mark.parametrize("read", [read_structures, lambda path: ase.io.read(path, ":")])
def test_every_bit_comes_back_for_us_and_for_ase(read, scale, tmp_path):
    calls = written(path := tmp_path / "calls.extxyz", scale)
    assert list(map(facts, Ledger(TEMPLATE, path).calls)) == list(map(facts, calls))
    for atoms, call in zip(read(path), calls, strict=True):
        assert np.array_equal(atoms.positions, call.positions) and atoms.get_tags().tolist() == [1, 2, 3]
        assert atoms.info == TEMPLATE.info | {"call": call.number} | ({"failed": ERROR} if call.failed else {})
        if not call.failed:
            assert atoms.get_potential_energy() == call.energy and np.array_equal(atoms.get_forces(), -call.gradient)


@pytest.mark.parametrize("padding", [b"", b"\0" * 5000])
def test_a_file_cut_at_any_byte_keeps_its_whole_frames(padding, tmp_path):
    calls = written(path := tmp_path / "calls.extxyz")
    whole = path.read_bytes()
    for size in range(0, len(whole), 37):
        path.write_bytes(whole[:size] + padding)
        ledger = Ledger(TEMPLATE, path)
        assert len(ledger.calls) == whole[:size].count(b"\n") // 5
        for call in calls[len(ledger.calls) :]:
            ledger.append(call, was_slow=False)
        ledger.close()
        assert path.read_bytes() == whole


def test_damage_before_whole_frames_is_refused_rather_than_cut_off(tmp_path):
    written(path := tmp_path / "calls.extxyz")
    path.write_bytes(path.read_bytes().replace(b"call=2", b"?", 1))
    with pytest.raises(ValueError, match="damaged after byte"):
        Ledger(TEMPLATE, path)


def test_each_slow_call_waits_for_the_disk(tmp_path, monkeypatch):
    ledger = Ledger(TEMPLATE, path := tmp_path / "calls.extxyz")
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda _: synced.add(path.read_text().count("Properties")))
    for number in (1, 2, 3):
        ledger.append(Call(np.eye(3), 0.0, np.eye(3), "", number), was_slow=True)
    ledger.close()
    assert {1, 2, 3} <= synced
