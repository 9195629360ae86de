import json
from pathlib import Path

import ase.io
import pytest

from funnel_bo.rff import RFFModel

from molecules import frames


def test_fit_then_sample(command):
    ase.io.write("train.extxyz", frames(100))
    status, out, _ = command("fit train.extxyz --n-features 40 --steps 30 --json")
    report = json.loads(out)
    assert status == 0 and report["held_out"] == 10 and report["forces"]["mae"] < 0.02
    status, out, _ = command("sample model.pt train.extxyz --chains 4 --n-samples 40 --warmup 50 --temperature 200")
    trajectory, model = ase.io.read("chain.extxyz", ":"), RFFModel.load("model.pt")
    assert status == 0 and "split R-hat" in out and len(trajectory) == 160
    assert model(trajectory[-1]).item() == pytest.approx(trajectory[-1].get_potential_energy(), abs=1e-6)
    assert all(Path(name).stat().st_size > 10_000 for name in ("model-parity.png", "chain-trace.png"))
    assert "--overwrite" in command("fit train.extxyz")[2]


def test_unknown_keys_are_listed_and_can_be_named(command):
    structures = frames(20)
    for atoms in structures:
        atoms.info["U0"], atoms.arrays["pull"], atoms.calc = atoms.get_potential_energy(), atoms.get_forces(), None
    ase.io.write("train.extxyz", structures)
    status, _, error = command("fit train.extxyz")
    assert status == 2 and "frame 0 has no energy; its keys are: U0" in error and "--energy-key" in error
    assert command("fit train.extxyz --energy-key U0 --forces-key pull --n-features 10 --steps 2")[0] == 0
