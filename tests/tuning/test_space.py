import re
import sys
import types
from pathlib import Path

import gin
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from funnel_bo.tuning import read_config, search_space, tune_hyperparameters

from tunables import BigModel, Model

HEAD = "model/hyperparameter.class_to_tune = @Model\n"


def space_of(text):
    gin.parse_config(HEAD + text)
    return search_space()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(1, 3)", IntDistribution(1, 3)),
        ("(1, %TOP)", IntDistribution(1, 7)),
        ("%RANGE", IntDistribution(2, 7)),
        ("(1e-5, 3e-4)", FloatDistribution(1e-5, 3e-4)),
        ("(0, 0.4)", FloatDistribution(0, 0.4)),
        ('(8, 128, "log", 2)', IntDistribution(8, 128, log=True)),
        ('(0.005, 1, "log-uniform")', FloatDistribution(0.005, 1, log=True)),
        ("[1, 3]", CategoricalDistribution([1, 3])),
        ("(2, 5, 10)", CategoricalDistribution([2, 5, 10])),
        ("(True, False)", CategoricalDistribution([True, False])),
        ('("a", "b")', CategoricalDistribution(["a", "b"])),
        ("[None, 'log', 1.0]", CategoricalDistribution([None, "log", 1.0])),
    ],
)
def test_ranges_and_choices(text, expected):
    space = space_of(f"model/hyperparameter.h = {text}\nTOP = 7\nRANGE = (2, %TOP)")
    assert space.distributions == {"Model.h": expected}


@pytest.mark.parametrize(
    ("text", "value"),
    [("5", 5), ("%FIVE", 5), ("[5]", 5), ("(5,)", 5), ("(3, 3)", 3), ("[(1, 2)]", (1, 2)), ("'ab'", "ab")],
)
def test_fixed_values(text, value):
    space = space_of(f"model/hyperparameter.h = {text}\nFIVE = 5")
    space.bind({})
    assert not space.dimensions and repr(Model().h) == repr(value)


def test_choices_keep_their_types(tmp_path):
    gin.parse_config(HEAD + "model/hyperparameter.kind = [1, 1.0, True, '1', (3, 3), [3, 3], None, @BigModel]")
    seen = []
    tune_hyperparameters(lambda _: seen.append(Model().kind) or float(Model().kind is not BigModel), tmp_path)
    assert sorted(map(repr, seen)) == sorted(map(repr, [1, 1.0, True, "1", (3, 3), [3, 3], None, BigModel]))
    gin.clear_config()
    gin.parse_config_file(str(tmp_path / "best.gin"))
    assert Model().kind is BigModel


@pytest.mark.parametrize(
    "line",
    [
        "model/hyperparameter.h = (0.0003, 1e-05)",
        "model/hyperparameter.h = []",
        "model/hyperparameter.h = (0.0, 1.0, 'log')",
        "model/hyperparameter.h = (1, 9, 'lgo')",
        "model/hyperparameter.h = (1, 9, 'log', 'two')",
        "model/hyperparameter.h = (1, 5, 9, 'log')",
        "model/hyperparameter.h = %MISSING",
        "model/hyperparameter.hh = (1, 9)",
        "modle/hyperparameter.h = (1, 9)",
        "hyperparameter.h = (1, 9)",
        "model/hyperparameter.class_to_tune = 'Model'",
        "tune_hyperparameters.scopes = ['modle']",
        "tune_hyperparameters.n_calls = -1",
        "tune_hyperparameters.n_initial_points = 'five'",
        "LCModelStopper.max_steps = 0",
        "Model.kind = %MISSING",
    ],
)
def test_a_mistake_is_named_before_any_training(line):
    Path("bad.gin").write_text(HEAD + line)
    gin.parse_config_file("bad.gin")
    with pytest.raises(ValueError, match=re.escape(f"bad.gin, line 2: {line}")):
        tune_hyperparameters(lambda _: pytest.fail("trained"), "study")
    assert not Path("study").exists()


LEVELS = ["model/hyperparameter.width = (4, 6)", "model/hyperparameter.width = 6", "Model.width = 8"]


@pytest.mark.parametrize("order", [(0, 1), (1, 0), (0, 1, 2), (2, 1, 0), (2, 0)])
def test_precedence_does_not_depend_on_the_order(order, caplog):
    space_of("\n".join(LEVELS[level] for level in order)).bind({})
    assert Model().width == (8 if 2 in order else 6) and "(4, 6) is shadowed" in caplog.text


def test_within_a_level_bindings_beat_later_files_which_beat_earlier_and_included_ones():
    def says(high, *parameters):
        return "".join(f"model/hyperparameter.{parameter} = (0, {high})\n" for parameter in parameters)

    Path("included.gin").write_text(HEAD + says(1, "h", "width", "kind") + "BigModel.h = 1")
    Path("first.gin").write_text(says(2, "h", "width", "kind") + "BigModel.h = 2\ninclude 'included.gin'")
    Path("second.gin").write_text(says(3, "h", "width"))
    read_config(["first.gin", "second.gin"], [says(4, "h")])
    assert [distribution.high for distribution in search_space().distributions.values()] == [4, 3, 2]
    assert BigModel().h == 2


def test_a_class_with_a_longer_name_pins_nothing():
    assert "Model.h" in space_of("model/hyperparameter.h = (1, 3)\nBigModel.h = 2").distributions


def test_clearing_gin_forgets_the_statements():
    space_of("model/hyperparameter.h = 2")
    gin.clear_config()
    assert "Model.h" in space_of("model/hyperparameter.h = (1, 3)").distributions


def test_two_scopes_may_tune_one_class_under_their_own_names():
    text = "a/hyperparameter.class_to_tune = @left/Model\na/hyperparameter.h = (1, 3)\nmodel/hyperparameter.h = (4, 6)"
    space_of(text).bind({"left/Model.h": 2, "Model.h": 5})
    assert (gin.get_configurable("left/Model")().h, Model().h) == (2, 5)


def test_numpy_scalars_are_bound_as_python_values():
    gin.parse_config(HEAD)
    gin.bind_parameter("model/hyperparameter.width", (np.int64(1), np.int64(5)))
    gin.bind_parameter("model/hyperparameter.h", np.float32(0.5))
    tune_hyperparameters(lambda _: np.float32(Model().width), n_calls=5)
    assert (type(Model().width), type(Model().h)) == (int, float)


def test_includes_resolve_beside_their_file_and_from_the_working_folder():
    Path("configs").mkdir()
    Path("configs/main.gin").write_bytes(b"\xef\xbb\xbfinclude 'beside.gin'\r\n\r\ninclude 'configs/here.gin'\r\n")
    Path("configs/beside.gin").write_text("Model.h = 1")
    Path("configs/here.gin").write_text("Model.width = 2")
    gin.parse_config_file("configs/main.gin")
    assert (Model().h, Model().width) == (1, 2)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"include 'b.gin'", "a.gin -> b.gin -> a.gin"),
        (b"include 'c.gin'", "c.gin"),
        (b"\nModel.h = relu", "a.gin, line 2: Model.h = relu"),
        (b"Model.h = (1,\n", "a.gin"),
        (b"Modle.h = 1", "Modle.*\n.*a.gin"),
        (b"import no_such_module", "a.gin: No module"),
        ("Model.h = 1".encode("utf-16"), "a.gin is not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(contents, message):
    Path("a.gin").write_bytes(contents)
    Path("b.gin").write_text("include 'a.gin'")
    with pytest.raises(ValueError, match=message):
        read_config(["a.gin"])


@given(st.text("()[]{},:01.e-'log%@Model TN", max_size=14))
def test_any_value_gives_a_space_or_a_clear_error(text):
    gin.clear_config()
    try:
        read_config(bindings=[HEAD, f"model/hyperparameter.h = {text}"])
        space = search_space()
    except ValueError as error:
        assert "hyperparameter.h" in str(error)
    else:
        assert len(space.description()) == 1


def test_every_yaib_model_file(data, monkeypatch):
    root = data / "gin"
    monkeypatch.chdir(root)
    texts = "\n".join(path.read_text() for path in root.glob("configs/**/*.gin"))
    for module in re.findall(r"^import (icu\S+)", texts, re.MULTILINE):
        for name in module, "icu_benchmarks":
            monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    __import__("gin.torch.external_configurables")
    for name in set(re.findall(r"@(\w+)", texts) + re.findall(r"^(\w+)\.\w+ *=", texts, re.MULTILINE)):
        if not gin.config._REGISTRY.matching_selectors(name):
            gin.external_configurable(lambda **_: None, name, module="yaib")
    spaces = {}
    for path in root.glob("configs/*_models/*.gin"):
        gin.clear_config()
        read_config(["configs/tasks/BinaryClassification.gin", path])
        space = spaces[path.parent.name[0], path.stem] = search_space()
        written = dict(re.findall(r"^\w+/hyperparameter\.(\w+) = ([^#\n]*)", path.read_text(), re.MULTILINE))
        assert {key[2] for key in space.dimensions} == {name for name, text in written.items() if text[0] in "(["}
    assert spaces["p", "LSTM"].description() == {
        "Adam.lr": "(1e-05, 0.0003)",
        "Adam.weight_decay": "1e-06",
        "LSTMNet.hidden_dim": '(32, 256, "log")',
        "LSTMNet.layer_dim": "(1, 3)",
        "LSTMNet.num_classes": "2",
    }
    assert spaces["p", "RFClassifier"].distributions["RFClassifier.max_depth"] == CategoricalDistribution([5, 10, 20])
