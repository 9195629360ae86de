"""What a released version stored opens whole. `tests/stored/N` was written in format version N, and never changes."""

import json
import shutil
from pathlib import Path

import gin
import numpy as np
import pytest
from ase.calculators.emt import EMT
from ase.io import read

from funnel_bo import Coordinator, FunnelModel, FunnelModelBatch
from funnel_bo.potentials import LennardJones
from funnel_bo.rff import LocalRFFModel, RFFModel
from funnel_bo.search import find_minimum
from funnel_bo.stopping import LCModelStopper
from funnel_bo.tuning import tune_hyperparameters

from molecules import SHAPE


@gin.configurable
def stored_parabola(fold, x=0.0):
    return (x - 0.3) ** 2


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    """What the version that wrote the files answered. A copy of them is the working folder."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    yield json.loads(Path("expected.json").read_text())
    gin.clear_config()


@pytest.mark.parametrize("kind", [FunnelModel, FunnelModelBatch, Coordinator])
def test_surrogates(kind, expected):
    prediction = kind.load(f"{kind.__name__}.zip").predict([[0.2, 0.3, 0.5]])
    np.testing.assert_allclose([part.tolist() for part in prediction], expected[kind.__name__], rtol=1e-9)


def test_energy_model(expected):
    model = RFFModel.load("RFFModel.zip")
    np.testing.assert_allclose([model(SHAPE).item(), float(model.variance(SHAPE)[0])], expected["RFFModel"], rtol=1e-6)


def test_run_folder(expected):
    energy, calls = expected["run"]
    result = find_minimum(LennardJones(), 13, 2 * calls, out="run", resume=True, **expected.get("run_options", {}))
    assert result.energy == pytest.approx(energy) and result.isomers[0].first_call == expected["first_call"]


def test_local_model_and_learned_run(tmp_path):
    stored = Path(__file__).with_name("stored") / "2"
    folder = shutil.copytree(stored / "learned", tmp_path / "run")
    best = read(folder / "best.extxyz")
    expected = json.loads((stored / "expected.json").read_text())["LocalRFFModel"]
    assert LocalRFFModel.load(stored / "LocalRFFModel.zip")(best).item() == pytest.approx(expected, abs=1e-7)
    result = find_minimum(EMT(), "Cu3", 6, out=folder, resume=True)
    assert result.method == "learned" and result.energy <= best.get_potential_energy() + 1e-8


def test_stopper(expected):
    stopper = LCModelStopper.from_json(json.loads(Path("stopper.json").read_text()))
    assert [stopper.observations, stopper.best_finished] == expected["stopper"]
    assert stopper.early_stopping_patience == 0.25  # not the later default


def test_study(expected):
    gin.parse_config("a/hyperparameter.class_to_tune = @stored_parabola\na/hyperparameter.x = (0.0, 1.0)")
    study = tune_hyperparameters(stored_parabola, "study.journal", n_calls=4)
    assert [trial.value for trial in study.trials[:3]] == expected["study"] and len(study.trials) == 4
    assert (study.user_attrs["format_version"], study.user_attrs["seed"]) == (2, 0)
