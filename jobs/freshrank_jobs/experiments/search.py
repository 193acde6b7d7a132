"""Searches a spec's rates, sizes, regularisation and epochs with Optuna. Its journal lets a search resume."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState

from freshrank.errors import InputError, PermanentError, RefusedError
from freshrank.evaluation.scoreboard import scoreboard
from freshrank.spec import Spec
from freshrank.storage.documents import Value
from freshrank_jobs.experiments.lab import Lab

RATES = {"train.learning_rate": (1e-4, 2e-2), "train.embedding_rate": (5e-3, 0.3)}
CHOICES: dict[str, list[Any]] = {
    "train.epochs": ["auto", 1, 2, 4],
    "train.batch_size": [None],
    "train.dropout": [0.0, 0.1, 0.3],
    "train.weight_decay": [0.0, 0.01, 0.1],
    "table.min_count": [2, 1, 5],
    "model.embedding_dim": [16, 8, 32],
    "model.hidden": [[256, 128, 64], [64, 32], [512, 256, 128]],
}
# So many trials draw at random, and so many end before any is pruned.
RANDOM_TRIALS, UNPRUNED_TRIALS = 8, 4
STARTS = 2  # the defaults, and the spec as it is


class Tried(Value):
    number: int
    outcome: str
    value: float  # the mean of the gate's metric over the days that it got through
    changes: dict[str, Any]


def run_trial(lab: Lab, number: int) -> None:
    """The first trial has the defaults, and the second the spec as it is. One that was killed is made again."""
    experiment, study = lab.experiment, _study(lab, number)
    for earlier in (each for each in study.trials if each.user_attrs.get("number") == number):
        if earlier.state in (TrialState.COMPLETE, TrialState.PRUNED):
            return
        study.tell(earlier.number, state=TrialState.FAIL, skip_if_finished=True)
    space, spec = _space(experiment.spec), experiment.spec
    starts = [_parameters(spec, space, of_defaults=True), _parameters(spec, space)]
    if number < STARTS and starts[number] not in starts[:number]:
        study = _study(lab, number, starts[number])
    trial = study.ask(space)
    trial.set_user_attr("number", number)
    changes = _changes(spec, trial.params)
    try:
        value = _value(lab, changed(spec, changes), trial)
    except InputError:
        raise
    except (RefusedError, PermanentError) as error:  # Too high a rate can make training diverge.
        lab.tell(str(error))
        value = 0
    ended = study.tell(trial, state=TrialState.PRUNED) if value is None else study.tell(trial, value)
    result = "was pruned" if value is None else f"has {ended.value:.4f}"
    best = max((each.value for each in tried(lab) if each.outcome == "complete"), default=math.nan)
    shown = ", ".join(f"{key}={json.dumps(own)}" for key, own in changes.items()) or "no change"
    lab.tell(f"Trial {number + 1} of {experiment.trials} {result}; the best has {best:.4f}. {shown}")


def tried(lab: Lab) -> list[Tried]:
    """List the trials that have ended, the best first."""
    found = [
        Tried(
            number=each.user_attrs["number"] + 1,
            outcome=each.state.name.lower(),
            value=each.value or 0,
            changes=_changes(lab.experiment.spec, each.params),
        )
        for each in _study(lab).get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])
    ]
    return sorted(found, key=lambda each: (each.outcome != "complete", -each.value))


def chosen(lab: Lab, trials: Sequence[Tried]) -> Tried:
    """The best of many trials is partly lucky. So it must clearly beat the better of the defaults and the spec."""
    best, spec = trials[0], lab.experiment.spec
    known = next((each for each in trials if each.number <= STARTS and each.outcome == "complete" and each.value), best)
    if known is best:
        return best
    finalists = {f"trial {each.number}": changed(spec, each.changes) for each in (known, best)}
    for name, own in finalists.items():
        lab.replay(name, own)
    if lab.compared(finalists, lab.experiment.searched_days).winner == f"trial {best.number}":
        return best
    lab.tell(f"Trial {best.number} is not clearly better than trial {known.number}, which is therefore kept.")
    return known


def changed(spec: Spec, changes: Mapping[str, Any]) -> Spec:
    content = spec.model_dump()
    for key, value in changes.items():
        section, name = key.split(".")
        content[section][name] = value
    return Spec.model_validate(content)


def _value(lab: Lab, spec: Spec, trial: optuna.Trial) -> float | None:
    """Replay the days before the judged ones. Return None once the trial trails the median of the others."""
    days, total, rows = lab.experiment.searched_days, 0.0, 0
    for day, batches in lab.scored_days(spec, days):
        with scoreboard(lab.folder) as board:
            board.add("", batches)
            scores = board.measure(0)[""][0]
        if math.isfinite(value := scores[spec.gate.metric]):
            total, rows = total + value * scores.rows, rows + scores.rows
            trial.report(total / rows, days.index(day))
            if day != days[-1] and trial.should_prune():
                return None
    return total / max(rows, 1)


def _study(lab: Lab, seed: int = 0, fixed: Mapping[str, Any] | None = None) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    journal = str(lab.folder / "trials.log")
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
    return optuna.create_study(
        study_name="search",
        storage=JournalStorage(JournalFileBackend(journal, JournalFileOpenLock(journal))),
        sampler=optuna.samplers.PartialFixedSampler(dict(fixed), sampler) if fixed else sampler,
        pruner=optuna.pruners.MedianPruner(n_startup_trials=UNPRUNED_TRIALS),
        direction="maximize",
        load_if_exists=True,
    )


def _space(spec: Spec) -> dict[str, BaseDistribution]:
    """Widen the usual ranges to take in the spec's own values. Choices are in JSON, since Optuna stores no lists."""
    space: dict[str, BaseDistribution] = {
        key: FloatDistribution(min(low, _get(spec, key)), max(high, _get(spec, key)), log=True)
        for key, (low, high) in RATES.items()
    }
    for key, choices in CHOICES.items():
        if not key.startswith("model.") or key.removeprefix("model.") in spec.model.options:
            own = [] if _get(spec, key) in choices else [_get(spec, key)]
            space[key] = CategoricalDistribution([json.dumps(each) for each in (*choices, *own)])
    return space


def _parameters(spec: Spec, space: Mapping[str, BaseDistribution], of_defaults: bool = False) -> dict[str, Any]:
    if of_defaults:
        spec = spec.model_copy(update={name: type(getattr(spec, name))() for name in ("train", "table", "model")})

    def as_choice(key: str) -> str:
        return json.dumps(next((each for each in CHOICES[key] if each == _get(spec, key)), _get(spec, key)))

    return {key: _get(spec, key) if key in RATES else as_choice(key) for key in space}


def _changes(spec: Spec, parameters: Mapping[str, Any]) -> dict[str, Any]:
    values = {key: float(f"{own:.3g}") if key in RATES else json.loads(own) for key, own in parameters.items()}
    return {key: value for key, value in values.items() if value != _get(spec, key)}


def _get(spec: Spec, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(spec, section), name)
