"""The best trial's bindings, which the study keeps and best.gin repeats."""

import optuna
from optuna.trial import FrozenTrial, TrialState

from funnel_bo._support import storage
from funnel_bo.tuning import statements
from funnel_bo.tuning.schema import read_folds
from funnel_bo.tuning.space import Space


def _where_it_ended(trial: FrozenTrial) -> str:
    """Only a patience or ``max_steps`` that the user gave ends a complete trial, whose program might have gone on."""
    cuts = [
        f"step {len(fold.curve)} of fold {index}"
        for index, fold in enumerate(read_folds(trial))
        if fold.stopped_by is not None
    ]
    return f" The stopper ended it at {', '.join(cuts)}." if cuts else ""


def keep_best(study: optuna.Study, space: Space, out: storage.PathLike | None, or_any: bool = False) -> None:
    """Bind the best values, and write them down. With ``or_any``, a seeded point stands in for a missing best."""
    stored = study.user_attrs.get("best_bindings", "")
    if study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,)):
        best = study.best_trial
        space.bind(best.params)
        loss = f"# Trial {best.number}, with the loss {best.value!r}."
        # The other bindings may have changed since that trial ran, and only its own give its loss.
        bindings = stored.partition("\n")[2] if stored.startswith(loss) else statements.programs_text()
        text = f"{loss}{_where_it_ended(best)}\n{bindings}"
    elif or_any:
        space.bind(optuna.create_study(sampler=study.sampler).ask(space.distributions).params)
        text = "# A seeded point of the search space: nothing has been tuned.\n" + statements.programs_text()
    else:
        return
    if text != stored:
        study.set_user_attr("best_bindings", text)
    if out is not None:
        with storage.replacing(out) as scratch:
            scratch.write_text(text, encoding="utf-8")
