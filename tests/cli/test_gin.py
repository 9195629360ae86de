import json
import sys
from pathlib import Path

import gin
import pytest

from funnel_bo.cli.gin_options import one_binding_per_flag
from funnel_bo.potentials import LennardJones
from funnel_bo.search import find_minimum

CONFIGS = Path(__file__).parents[2] / "configs"
NETWORK = f"tune {CONFIGS}/tune_network.gin -hp EPOCHS=8"


@pytest.fixture
def command(command, monkeypatch):
    def in_a_fresh_configuration(line):
        gin.clear_config()
        return command(line)

    monkeypatch.setattr(sys, "path", list(sys.path))
    yield in_a_fresh_configuration
    gin.clear_config()


def test_bindings_are_split_and_repeats_add_up():
    words = ["tune", "-hp", "a=1", "b = (1, 2)", "x.gin", "--out", "c=d", "-hp", "e=5"]
    assert one_binding_per_flag(words) == [*words[:3], "-hp", *words[3:]]


def test_tuning_a_network_and_going_on(command):
    status, out, _ = command(f"{NETWORK} tune_hyperparameters.n_calls=3 --out run")
    assert status == 0 and "Adam.lr" in out and out.count(" best ") == 1 and Path("run/trials.png").exists()
    status, _, error = command(f"{NETWORK} --out run")
    assert status == 2 and "--resume" in error
    result = json.loads(command(f"{NETWORK} tune_hyperparameters.n_calls=7 --out run --resume --json")[1])
    assert len(result["trials"]) == 7
    gin.clear_config()
    gin.parse_config_file(result["bindings"])
    losses = [list(gin.get_configurable("train")(fold))[-1] for fold in (0, 1)]
    assert sum(losses) / 2 == pytest.approx(result["best_loss"])


def test_tuning_the_search_and_searching_with_the_result(command):
    small = "-hp find_minimum.composition=31 find_minimum.budget=600"
    line = (
        f"tune {CONFIGS}/tune_search.gin {small} tune_hyperparameters.n_calls=4 tune_hyperparameters.folds_to_tune_on=1"
    )
    tuned = json.loads(command(f"{line} --json")[1])
    settings = {name.split(".")[1]: value for name, value in tuned["best_params"].items()}
    assert tuned["best_loss"] == find_minimum(LennardJones(), 31, 600, **settings).energy
    assert json.loads(command(f"search {tuned['bindings']} --json")[1])["energy"] == tuned["best_loss"]


def test_closing_the_curve_ends_the_search(command):
    from funnel_bo.cli.configurables import best_energy_curve

    gin.parse_config(
        "find_minimum.composition = 13\nfind_minimum.potential = @LennardJones()\nfind_minimum.budget = 1e9"
    )
    curve = best_energy_curve(0, steps=10**7)
    assert next(curve) < -40
    curve.close()


def test_tuning_the_energy_model(command):
    small = "tune_hyperparameters.n_calls=2 rattled_copper.count=30 model/hyperparameter.steps=10"
    status, out, error = command(f"tune {CONFIGS}/tune_fit.gin -hp {small} --json")
    assert status == 0 and "shadowed" in error and 0 < json.loads(out)["best_loss"] < 0.05


def test_options_beat_bindings_which_beat_the_file(command):
    line = f"search {CONFIGS}/search.gin --json -hp find_minimum.composition=3 find_minimum.budget=100 Morse.epsilon=2"
    assert json.loads(command(line)[1])["energy"] == pytest.approx(-6)
    assert json.loads(command(line.replace("search ", "search 4 ", 1))[1])["energy"] == pytest.approx(-12)


def test_fit_takes_a_gin_file(command):
    result = json.loads(command(f"fit {CONFIGS}/fit.gin -hp rattled_copper.count=40 --steps 20 --no-wall --json")[1])
    assert result["frames"] == 40 and result["forces"]["mae"] < 0.05


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune", "give a gin file"),
        ("tune missing.gin", "missing.gin"),
        (f"{NETWORK} model/hyperparameter.widht=3", "widht"),
        (f"{NETWORK} Net.activation=Tanh", "quotes"),
        (f"{NETWORK} tune_hyperparameters.objective=None", "objective must be a function"),
        (f"search {CONFIGS}/search.gin -hp find_minimum.budgte=1", "budgte"),
        (f"search {CONFIGS}/search.gin --param rho=3", "--param needs --potential"),
        ("search", "give a composition"),
        ("search 13 --budgte 5", "no such option: --budgte"),
        ("fit", "give a file of frames"),
    ],
)
def test_mistakes_are_one_line_and_leave_nothing(command, line, message):
    status, _, error = command(line)
    assert status == 2 and message in error and error.count("\n") == 1 and not list(Path().iterdir())
