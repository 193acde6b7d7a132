"""The rule that decides whether a candidate may go live: a pure function of its evaluation."""

import math
from statistics import NormalDist
from typing import Literal

from freshrank.evaluation.metrics import METRICS, Scores
from freshrank.evaluation.results import BASELINE, BEST_BASELINE, CANDIDATE, OBSTACLES, OLD_ROLES, Evaluation, Role
from freshrank.spec import Spec
from freshrank.storage.documents import Document, Json, Value

TOLERATED_DROP, TOLERATED_SEGMENT_DROP = 0.002, 0.005
ERRORS = 2
AS_FAR_OFF = 0.05
# Every further comparison is a further chance to refuse a good model, so these take more evidence.
BEST_BASELINE_ERRORS, SEGMENTS_FALSE_ALARMS = 2.5, 0.01
# A segment with fewer users than this is not judged.
SEGMENT_UNITS = 30
# A gain is implausible if it is this large, and also this share of all that there was to gain.
JUMP, JUMP_SHARE = 0.1, 0.5
# What each check's failure means, in words that need no knowledge of the gate.
REFUSALS = {
    "holdout": "too few rows were held out to judge it",
    "finite": "some of its scores are not numbers",
    "labels": "the day's labels seem to be broken",
    "floor": "it ranks worse than the spec demands",
    BASELINE: "it was not shown to be as good as the live one",
    "leak": "it is too good to be true",
    "chance": "it is not clearly better than guessing",
    "calibration": "its scores are too high or too low on average",
    BEST_BASELINE: "it was not shown to be as good as an earlier live one",
    "segments": "it is clearly worse than the live one for some of the traffic",
}

Outcome = Literal["passed", "failed", "inconclusive", "skipped"]


class Check(Value):
    name: str
    outcome: Outcome
    detail: str

    @property
    def passed(self) -> bool:
        return self.outcome != "failed"


class Verdict(Document):
    KIND = "verdict"

    format: int = 2
    checks: list[Check]
    summary: str = ""  # one sentence without figures
    sets_the_bar: bool = False  # whether later candidates are held to this one, and no longer to an older one
    shortfall: float = 0  # how far the baseline's AUC on these rows is below its own, beyond the noise

    @classmethod
    def upgrade(cls, content: Json) -> Json:
        checks = [check | {"name": OLD_ROLES.get(check["name"], check["name"])} for check in content["checks"]]
        return content | {"checks": checks}

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def reason(self) -> str:
        """Give the summary, and then the figures of the first check that failed, or those of the comparison."""
        failed = [check for check in self.checks if not check.passed]
        telling = failed[:1] or [check for check in self.checks if check.name in ("floor", BASELINE)]
        return " ".join([self.summary, *(check.detail for check in telling)]).strip()


def judge(evaluation: Evaluation, spec: Spec) -> Verdict:
    """Run every check of the gate. Each comparison is written so that a NaN fails it."""
    rules = {
        "holdout": _holdout,
        "finite": _finite,
        "labels": _labels,
        "floor": _floor,
        BASELINE: lambda *_: _versus(evaluation, spec, BASELINE, ERRORS),
        "leak": _leak,
        "chance": _chance,
        "calibration": _calibration,
        BEST_BASELINE: lambda *_: _versus(evaluation, spec, BEST_BASELINE, BEST_BASELINE_ERRORS),
        "segments": _segments,
    }
    found = {name: rule(evaluation, spec) for name, rule in rules.items()}
    checks = [Check(name=name, outcome=outcome, detail=detail) for name, (outcome, detail) in found.items()]
    bar = evaluation.main.get(BEST_BASELINE if BEST_BASELINE in evaluation.baselines else BASELINE)
    ours, metric = evaluation.main[CANDIDATE], spec.gate.metric
    better = bar is None or ours[metric] - bar[metric] > BEST_BASELINE_ERRORS * bar.error_of_gap(metric)
    summary = _summary(evaluation, spec, {check.name: check.outcome for check in checks})
    return Verdict(checks=checks, summary=summary, sets_the_bar=better, shortfall=_shortfall(evaluation))


def _summary(evaluation: Evaluation, spec: Spec, outcomes: dict[str, Outcome]) -> str:
    if failed := [name for name, outcome in outcomes.items() if outcome == "failed"]:
        return f"The model is refused, because {REFUSALS[failed[0]]}."
    if BASELINE not in evaluation.baselines:
        return "The model meets the minimum standards, so it passes."
    if outcomes[BASELINE] == "skipped":
        return "The model could not be compared with the live one, but it meets the minimum standards, so it passes."
    if outcomes[BASELINE] == "inconclusive":
        return "The model is about as good as the live one, so it passes for being fresher."
    if evaluation.main[CANDIDATE][spec.gate.metric] > evaluation.main[BASELINE][spec.gate.metric]:
        return "The model is clearly better than the live one, so it passes."
    return "The model is a little worse than the live one, but by so little that it passes for being fresher."


def implausible_jump(evaluation: Evaluation) -> float | None:
    """Return the candidate's gain in AUC, if it is too large to believe. A live model that has aged is no yardstick."""
    if BASELINE not in evaluation.baselines or math.isnan(before := evaluation.baselines[BASELINE].own_auc):
        return None
    before = max(before, evaluation.main[BASELINE].auc) if BASELINE in evaluation.main else before
    gain = (ours := evaluation.main[CANDIDATE]).auc - before
    return gain if gain >= max(JUMP, JUMP_SHARE * (1 - before), ERRORS * ours.auc_error) else None


def _shortfall(evaluation: Evaluation) -> float:
    if BASELINE not in evaluation.main:
        return 0
    theirs = evaluation.main[BASELINE]
    return max(0, evaluation.baselines[BASELINE].own_auc - theirs.auc - ERRORS * theirs.auc_error)


def _if(passed: bool) -> Outcome:
    return "passed" if passed else "failed"


def _enough(scores: Scores, spec: Spec) -> bool:
    return min(scores.positives, scores.rows - scores.positives) >= spec.holdout.min_positives


def _holdout(evaluation: Evaluation, spec: Spec) -> tuple[Outcome, str]:
    ours, needed = evaluation.main[CANDIDATE], spec.holdout.min_positives
    detail = f"The holdout has {ours.positives:,} positives in {ours.rows:,} rows"
    if _enough(ours, spec):
        return "passed", f"{detail}."
    scarce = "positives" if ours.positives < needed else "negatives"
    return (
        "failed",
        f"{detail}: too few {scarce} to judge a model, which takes {needed} (holdout.min_positives). Gather more logs.",
    )


def _finite(evaluation: Evaluation, _: Spec) -> tuple[Outcome, str]:
    broken = [label for label, models in evaluation.results.items() if not math.isfinite(models[CANDIDATE].log_loss)]
    return _if(not broken), f"Some scores for {broken[0]!r} are not numbers." if broken else "All scores are finite."


def _labels(evaluation: Evaluation, _: Spec) -> tuple[Outcome, str]:
    """Fail if neither the baseline nor the candidate can predict the labels, which means that the day is broken."""
    if BASELINE not in evaluation.main or math.isnan(evaluation.baselines[BASELINE].own_auc):
        return "skipped", "No earlier model can vouch for the labels."
    baseline, ours, theirs = evaluation.baselines[BASELINE], evaluation.main[CANDIDATE], evaluation.main[BASELINE]
    halfway = (baseline.own_auc + 0.5) / 2
    detail = (
        f"version {baseline.version} has an AUC of {theirs.auc:.4f} on them, and had {baseline.own_auc:.4f} on its own"
    )
    if all(model.auc + ERRORS * model.auc_error < halfway for model in (ours, theirs)):
        return "failed", f"The labels do not fit the features: {detail}. The candidate has {ours.auc:.4f}."
    return "passed", f"The labels can be predicted: {detail}."


def _floor(evaluation: Evaluation, spec: Spec) -> tuple[Outcome, str]:
    auc, floor = evaluation.main[CANDIDATE].auc, spec.gate.min_auc
    passed = auc >= floor
    return _if(passed), f"AUC {auc:.4f} {'meets' if passed else 'is short of'} the floor of {floor:g} (gate.min_auc)."


def _leak(evaluation: Evaluation, spec: Spec) -> tuple[Outcome, str]:
    if (gain := implausible_jump(evaluation)) is None:
        if BASELINE not in evaluation.baselines or math.isnan(evaluation.baselines[BASELINE].own_auc):
            return "skipped", "No earlier model has the same labels."
        return "passed", "AUC has not jumped."
    jump = f"AUC has jumped by {gain:.4f}, to {evaluation.main[CANDIDATE].auc:.4f}"
    worths = evaluation.explanation.features if evaluation.explanation else []
    # Counters and sequences see only earlier rows.
    cleared = {*spec.gate.trusted, *spec.features.history_keys}
    if sum(each.auc_drop for each in worths if each.name in cleared) >= gain / 2:
        return "passed", f"{jump}, through features that are trusted or computed from earlier rows."
    if (suspect := next((each for each in worths if each.name not in cleared), None)) is None:
        return "failed", f"{jump}, and no feature explains it. If it is real, `freshrank promote` the version."
    return "failed", (
        f"{jump}, and shuffling {suspect.name!r} takes {suspect.auc_drop:.4f} away: it may give the label away. Check "
        "that its value is known before a row is shown. If it is, list it in gate.trusted, or `freshrank promote` "
        "the version."
    )


def _chance(evaluation: Evaluation, _: Spec) -> tuple[Outcome, str]:
    ours = evaluation.main[CANDIDATE]
    margin = ERRORS * ours.auc_error
    passed = ours.auc - margin > 0.5
    return _if(passed), f"AUC {ours.auc:.4f} ± {margin:.4f} is {'' if passed else 'not '}clearly better than chance."


def _versus(evaluation: Evaluation, spec: Spec, role: Role, errors: float) -> tuple[Outcome, str]:
    baseline = evaluation.baselines.get(role)
    if baseline is None:
        return "skipped", f"There is no {'earlier model' if role == BASELINE else 'older champion'} to compare with."
    if baseline.not_compared:
        obstacle = f"Version {baseline.version} {OBSTACLES[baseline.not_compared]}, so it was not compared."
        return "skipped", f"{obstacle} {baseline.detail}".rstrip()
    theirs, metric = evaluation.main[role], spec.gate.metric
    name, subject = METRICS[metric].heading, "It" if metric == "auc" else f"Its {METRICS[metric].heading}"
    gain, margin = evaluation.main[CANDIDATE][metric] - theirs[metric], errors * theirs.error_of_gap(metric)
    if metric != "auc" and math.isnan(margin):
        return "failed", f"{name} (gate.metric) needs requests that have both classes, and the holdout has too few."
    tolerated = max(TOLERATED_DROP, margin)
    whose = (
        f"version {baseline.version}'s" if role == BASELINE else f"the older champion, version {baseline.version}, at"
    )
    detail = f"is {gain:+.4f} ± {margin:.4f} against {whose} {theirs[metric]:.4f} on the same rows"
    if not (math.isfinite(margin) and gain >= -tolerated):
        return "failed", f"{name} {detail}, and a drop of {tolerated:.4f} is the most that passes."
    if abs(gain) > margin:
        return "passed", f"{subject} {detail}."
    return "inconclusive", f"{subject} {detail}, which is within the noise. A drop of up to {tolerated:.4f} passes."


def _calibration(evaluation: Evaluation, spec: Spec) -> tuple[Outcome, str]:
    details = []
    same_labels = BASELINE in evaluation.baselines and not math.isnan(evaluation.baselines[BASELINE].own_auc)
    for label, models in evaluation.results.items():
        ours = models[CANDIDATE]
        if not _enough(ours, spec):
            continue
        noise = ERRORS * ours.mean_error / (ours.rate * (1 - ours.rate) or math.nan)
        off = abs(ours.log_odds_off)
        # The day's last hours may differ from the rest. Keeping a baseline that is as far off would help nobody.
        no_worse = (
            same_labels and BASELINE in models and off <= abs(models[BASELINE].log_odds_off) + max(noise, AS_FAR_OFF)
        )
        details.append(f"{label} is {ours.mean_score:.4g} on average, where its rate is {ours.rate:.4g}")
        if not (off <= math.log1p(spec.gate.max_miscalibration) + noise or no_worse):
            return "failed", f"The model is miscalibrated: its score for {details[-1]} (gate.max_miscalibration)."
    if not details:
        return "skipped", "No label has enough positives to tell."
    return "passed", f"The score for {'; for '.join(details)}."


def _segments(evaluation: Evaluation, spec: Spec) -> tuple[Outcome, str]:
    models = [(segment, segment.results[spec.main_label]) for segment in evaluation.segments]
    metric = spec.gate.metric
    compared = [(s, m) for s, m in models if BASELINE in m and (metric == "auc" or metric in m[BASELINE].gap_errors)]
    large = [(s, m) for s, m in compared if _enough(m[CANDIDATE], spec) and m[BASELINE].units >= SEGMENT_UNITS]
    if not large:
        return "skipped", "No segment has the live model's scores, and enough positives and users."
    errors = NormalDist().inv_cdf(1 - SEGMENTS_FALSE_ALARMS / len(large))
    for segment, scores in large:
        ours, theirs = scores[CANDIDATE], scores[BASELINE]
        tolerated = max(TOLERATED_SEGMENT_DROP, errors * theirs.error_of_gap(metric))
        if not ours[metric] - theirs[metric] >= -tolerated:
            value = "one of its rarer values" if segment.value is None else f"{segment.value!r:.80}"
            return "failed", (
                f"Where {segment.column} is {value}, {METRICS[metric].heading} is {ours[metric]:.4f} against the live "
                f"model's {theirs[metric]:.4f}, and a drop of {tolerated:.4f} is the most that passes."
            )
    return "passed", f"None of {len(large)} segments is clearly worse than with the live model."
