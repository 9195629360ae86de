import logging
import traceback
from pathlib import Path

import gin
import pytest

from funnel_bo.tuning import read_config, tune_hyperparameters
from funnel_bo.tuning.secrets import redacted

from tunables import BOWL, bowl

PASSWORD = "hunter2"


@pytest.mark.parametrize("start", ["postgresql:/me", "postgresql//me", "postgresql:me", "me", "nodialect://me"])
@pytest.mark.parametrize("kind", [str, Path])
def test_a_mistyped_url_makes_no_folder_and_is_not_repeated(start, kind):
    gin.parse_config(BOWL)
    with pytest.raises(ValueError, match="database") as refusal:
        tune_hyperparameters(bowl, kind(f"{start}:{PASSWORD}@host/db"))
    assert PASSWORD not in "".join(traceback.format_exception(refusal.value)) and not list(Path().iterdir())


def test_changed_text_is_logged_by_name_alone(caplog):
    for value in "'first-token'", "'second-token'":
        gin.parse_config(BOWL + f"Model.kind = {value}\nBigModel.h = {len(value)}")
        with caplog.at_level(logging.INFO):
            tune_hyperparameters(bowl, "run.journal", n_calls=1)
    assert "Model.kind has changed" in caplog.text and "was 13 and is 14" in caplog.text and "-token" not in caplog.text


def test_a_macro_for_the_checkpoint_stays_out_of_the_results():
    gin.parse_config(BOWL + f"URL = 'nodialect://me:{PASSWORD}@host/db'\ntune_hyperparameters.checkpoint = %URL")
    tune_hyperparameters(bowl, "run.journal", n_calls=1)
    assert PASSWORD not in Path("run-best.gin").read_text() + Path("run.journal").read_text()


@pytest.mark.parametrize(
    "binding",
    [f"tune_hyperparameters.checkpoint = nodialect://me:{PASSWORD}@host", f"Model.api_key = '{PASSWORD}'"],
)
def test_a_mistaken_binding_is_quoted_without_its_secret(binding):
    Path("a.gin").write_text(binding)
    for source in {"bindings": [binding]}, {"files": ["a.gin"]}:
        with pytest.raises(ValueError, match=r"\*\*\*") as refusal:
            read_config(**source)
        assert PASSWORD not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize("text", ["Net.max_tokens = 5", "a.gin, line 3: train.optimizer = @Adam", "x.tokenizer = 'a'"])
def test_ordinary_text_is_kept(text):
    assert redacted(text) == text
