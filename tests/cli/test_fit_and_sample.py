import csv
import json
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron

from funnel_bo.rff import LocalRFFModel, RFFModel
from funnel_bo.rff.choice import why_local

from molecules import frames

CASES = Path(__file__).parents[1] / "rff" / "training"
SMALL = "--n-features 10 --steps 2"


def rattled(atoms, count, std=0.05):
    structures = [atoms.copy() for _ in range(count)]
    for seed, structure in enumerate(structures):
        structure.rattle(std, seed)
        structure.calc = EMT()
        structure.get_forces()
    return structures


def test_fit_then_sample(command):
    ase.io.write("train.extxyz", frames(100))
    status, out, _ = command("fit train.extxyz --n-features 40 --steps 30 --json")
    report = json.loads(out)
    assert status == 0 and report["kind"] == "molecular" and report["held_out"] == 10 and report["forces"]["mae"] < 0.02
    ase.io.write("start.xyz", frames(1)[0][[4, 1, 0, 2, 3]])
    status, out, error = command("sample model.pt start.xyz --chains 4 --n-samples 40 --warmup 50 --temperature 200")
    trajectory = ase.io.read("chain.extxyz", ":")
    model = RFFModel.load("model.pt")
    assert status == 0 and "split R-hat" in out and "another order" in error and len(trajectory) == 160
    assert model(trajectory[-1]).item() == pytest.approx(trajectory[-1].get_potential_energy(), abs=1e-6)
    assert all(Path(name).stat().st_size > 10_000 for name in ("model-parity.png", "chain-trace.png"))
    assert "--overwrite" in command("fit train.extxyz")[2]


def test_unknown_keys_are_listed_and_can_be_named(command):
    structures = frames(20)
    for atoms in structures:
        atoms.info["U0"] = atoms.get_potential_energy()
        atoms.arrays["pull"] = atoms.get_forces()
        atoms.calc = None
    ase.io.write("train.extxyz", structures)
    status, _, error = command("fit train.extxyz")
    assert status == 2 and "frame 0 has no energy; its keys are: U0" in error and "--energy-key" in error
    status, out, _ = command(f"fit train.extxyz --energy-key U0 --forces-key pull {SMALL}")
    assert status == 0 and "U0, in eV" in out and "pull, in eV/angstrom" in out


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("two_label_sets", "--energy-key REF_energy"),
        ("gradients_as_forces", "--gradients"),
        ("atomic_units", "--energy-unit hartree --forces-unit hartree/bohr"),
    ],
)
def test_a_refusal_names_the_flags_that_cure_it(command, name, cure):
    status, _, error = command(f"fit {CASES / name}.xyz")
    assert status == 2 and cure in error and not Path("model.pt").exists()


def test_a_frame_without_labels_changes_nothing_but_is_reported(command):
    command(f"fit {CASES}/plain.xyz {SMALL} --out plain.pt")
    status, _, error = command(f"fit {CASES}/last_frame_no_forces.xyz {SMALL}")
    assert status == 0 and "frame 30 has no forces" in error
    assert RFFModel.load("model.pt").weights.tolist() == RFFModel.load("plain.pt").weights.tolist()


def test_which_frames_need_the_local_model():
    ethanol = rattled(molecule("CH3CH2OH"), 4)
    water = molecule("H2O")
    assert why_local(ethanol) is None and why_local(rattled(Icosahedron("Cu", 2)[:4], 4)) is None
    assert "Cu13 can trade" in why_local(rattled(Icosahedron("Cu", 2), 2))
    assert "differ in their atoms" in why_local([*ethanol, water])
    assert "bonds change" in why_local([*ethanol, ethanol[0][[0, 1, 2, 6, 4, 5, 3, 7, 8]]])
    shifted = np.concatenate([water.positions + 3 * step for step in np.eye(3)])
    assert "several molecules" in why_local([Atoms("OH2" * 3, shifted)])


def test_a_run_folder_of_mixed_sizes_is_fitted_and_sampled(command):
    calls = rattled(Icosahedron("Cu", 2)[:8], 12, 0.1) + rattled(Icosahedron("Cu", 2)[:6], 12, 0.1)
    Path("run").mkdir()
    ase.io.write("run/calls.extxyz", [Atoms("Cu2", [[0, 0, 0], [0, 0, 0]], info={"failed": "SCF"}), *calls])
    ase.io.write("run/isomers.extxyz", calls[-2:])
    status, out, _ = command("fit run --n-features 30 --out run/model.zip")
    assert status == 0 and "local: the frames differ in their atoms" in out
    status, out, _ = command("sample run --temperature 100..150 --n-samples 20 --warmup 20 --max-steps 4 --json")
    report = json.loads(out)
    last = ase.io.read("chain.extxyz")
    assert status == 0 and report["curve"]["temperature"][::100] == pytest.approx([100, 150])
    assert LocalRFFModel.load("run/model.zip")(last).item() == pytest.approx(last.get_potential_energy(), abs=1e-5)
    assert 0 < report["model_error"] < 1


def test_a_range_gives_the_melting_of_a_searchs_cluster(command):
    shutil.copytree(CASES.parents[1] / "stored" / "1" / "run", "run")
    Path("run/best.extxyz").rename("run/isomers.extxyz")
    status, out, _ = command("sample run --kT 0.12..0.4 --n-samples 300 --max-steps 24")
    with Path("chain-heat.csv").open() as file:
        cold, *_, hot = csv.DictReader(file)
    assert status == 0 and "round trips" in out and Path("chain-heat.png").stat().st_size > 10_000
    assert float(cold["icosahedral"]) > 0.98 and float(hot["disordered"]) > 0.8
    assert float(cold["heat_capacity"]) == pytest.approx(20, abs=4)  # 16.5 if it were harmonic


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("start.xyz", "or a --potential"),
        ("start.xyz --potential lj --kT 0.3..0.1", "rising range"),
        ("start.xyz --potential lj --temperature warm", "must be a number"),
        ("start.xyz --potential lj --thin 4", "needs a range"),
        ("start.xyz start.xyz", "is not a saved"),
        (". --potential lj", "has no isomers.extxyz"),
    ],
)
def test_bad_requests_to_sample_are_named(command, arguments, message):
    ase.io.write("start.xyz", frames(1))
    status, _, error = command(f"sample {arguments}")
    assert status == 2 and message in error
