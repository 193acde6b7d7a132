"""The rule that decides whether a candidate may go live: a pure function of its evaluation."""

import math
from collections.abc import Iterator
from statistics import NormalDist
from typing import Literal

from freshrank.evaluation.results import (
    BASELINE,
    BEST_BASELINE,
    CANDIDATE,
    MOST_DRIFT,
    OBSTACLES,
    OLD_ROLES,
    Drift,
    Evaluation,
    Role,
    Worth,
    miscalibration,
)
from freshrank.labels.metrics import METRICS, Scores
from freshrank.spec import Spec
from freshrank.spec.common import ITEM_NAMES, USER_NAMES, is_named
from freshrank.storage.documents import Document, Json, Value

TOLERATED_DROP, TOLERATED_SEGMENT_DROP = 0.002, 0.005
ERRORS = 2
AS_FAR_OFF = 0.05
# Every further comparison is a further chance to refuse a good model, so these take more evidence.
BEST_BASELINE_ERRORS, SCARCE_LABEL_ERRORS = 2.5, 3
# How often chance alone may make any other label seem broken or worse, or any segment worse, however many there are.
BROKEN_FALSE_ALARMS, LABELS_FALSE_ALARMS, SEGMENTS_FALSE_ALARMS = 0.002, 0.005, 0.005
# With fewer rows of a class than this, a label's standard errors say nothing.
FEWEST_OF_A_CLASS = 10
# A segment with fewer users than this is not judged.
SEGMENT_UNITS = 30
# A gain is implausible if it is this large, and also this share of all that there was to gain.
JUMP, JUMP_SHARE = 0.1, 0.5
# Where there is no earlier AUC to jump from, one that is clearly above this is too good to go live unseen.
ALL_BUT_PERFECT = 0.95
# A pooled AUC is high from the first of these on, and an AUC within a request is near chance below the second.
HIGH_AUC, NEAR_CHANCE = 0.6, 0.58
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
    needs_approval: bool = False  # whether it failed no check, but one that it must pass could not be made
    warnings: list[str] = []

    @classmethod
    def upgrade(cls, content: Json) -> Json:
        checks = [check | {"name": OLD_ROLES.get(check["name"], check["name"])} for check in content["checks"]]
        return content | {"checks": checks}

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def reason(self) -> str:
        """Give the summary, the figures of the first check that failed or of the comparison, and the warnings."""
        failed = [check for check in self.checks if not check.passed]
        telling = failed[:1] or [check for check in self.checks if check.name in ("floor", BASELINE)]
        return " ".join([self.summary, *(check.detail for check in telling), *self.warnings]).strip()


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
    findings = {name: rule(evaluation, spec) for name, rule in rules.items()}
    checks = [Check(name=name, outcome=outcome, detail=detail) for name, (outcome, detail) in findings.items()]
    bar = evaluation.main.get(BEST_BASELINE if BEST_BASELINE in evaluation.baselines else BASELINE)
    candidate, metric = evaluation.main[CANDIDATE], spec.gate.metric
    better = bar is None or candidate[metric] - bar[metric] > BEST_BASELINE_ERRORS * bar.error_of_gap(metric)
    verdict = Verdict(checks=checks, sets_the_bar=better, shortfall=_shortfall(evaluation))
    doubt = _doubt(evaluation, spec) if verdict.passed else None
    summary = _summary(evaluation, spec, {check.name: check.outcome for check in checks})
    return verdict.model_copy(
        update={
            "summary": f"The model needs approval, because {doubt}." if doubt else summary,
            "needs_approval": doubt is not None,
            "warnings": [*_offsets(evaluation), *_ranks_only_requests(evaluation.main[CANDIDATE], spec)],
        }
    )


def _doubt(evaluation: Evaluation, spec: Spec) -> str | None:
    """Say which judgement could not be made, if any."""
    if BASELINE in evaluation.baselines and evaluation.baselines[BASELINE].not_compared:
        return "it could not be compared with the live one"
    for label in all_but_perfect(evaluation):
        auc, worths = evaluation.results[label][CANDIDATE].auc, _worths(evaluation, spec, label)
        decisive = (worth.name for worth in worths if worth.auc_drop >= (auc - 0.5) / 2)
        # A user's or an item's id is known beforehand, however well it predicts.
        suspects = [
            name for name in decisive if name not in _cleared(spec) and not is_named([*USER_NAMES, *ITEM_NAMES], name)
        ]
        if suspects:
            return (
                f"its AUC of {auc:.4f} for {label} rests on {suspects[0]!r}, which may give the label away; if its "
                "value is known before a row is shown, list it in gate.trusted"
            )
    unknown = [label for label, models in evaluation.results.items() if not models[CANDIDATE].rows]
    return f"{unknown[0]} is null in every row of the holdout, so its score could not be judged" if unknown else None


def _summary(evaluation: Evaluation, spec: Spec, outcomes: dict[str, Outcome]) -> str:
    if failed := [name for name, outcome in outcomes.items() if outcome == "failed"]:
        return f"The model is refused, because {REFUSALS[failed[0]]}."
    if outcomes[BASELINE] == "skipped":
        return "The model meets the minimum standards, so it passes."
    if outcomes[BASELINE] == "inconclusive":
        return "The model is about as good as the live one, so it passes for being fresher."
    if evaluation.main[CANDIDATE][spec.gate.metric] > evaluation.main[BASELINE][spec.gate.metric]:
        return "The model is clearly better than the live one, so it passes."
    return "The model is a little worse than the live one, but by so little that it passes for being fresher."


def _offsets(evaluation: Evaluation) -> Iterator[str]:
    for label, offset in evaluation.offsets.items():
        yield f"To match the logs' rate, the odds of its scores for {label} were multiplied by {math.exp(offset):.2g}."


def _ranks_only_requests(candidate: Scores, spec: Spec) -> Iterator[str]:
    within = candidate["request_auc"]
    is_low = within < min(NEAR_CHANCE, (candidate.auc + 0.5) / 2)
    if candidate.auc >= HIGH_AUC and is_low and candidate.auc - within > ERRORS * candidate.request_auc_error:
        unit = "request" if spec.request or spec.logs.expand else f"value of {spec.group}"
        yield (
            f"Warning: AUC is {candidate.auc:.4f} over all rows, but only {within:.4f} within one {unit}, so the model "
            "hardly ranks the candidates. Give it features of the candidate item, such as counters keyed on its id."
        )


def _own_aucs(evaluation: Evaluation) -> dict[str, float]:
    """Return the baseline's AUC on its own holdout, for each label that meant then what it means now."""
    if (baseline := evaluation.baselines.get(BASELINE)) is None:
        return {}
    aucs = {label: scores.auc for label, scores in baseline.other_labels.items() if scores.rarer >= FEWEST_OF_A_CLASS}
    aucs = {next(iter(evaluation.results)): baseline.own_auc} | aucs
    return {label: auc for label, auc in aucs.items() if math.isfinite(auc)}


def implausible_jumps(evaluation: Evaluation) -> dict[str, float]:
    """Return each label's gain in AUC that is too large to believe. A live model that has aged is no yardstick."""
    jumps = {}
    for label, own_auc in _own_aucs(evaluation).items():
        candidate, baseline = evaluation.results[label][CANDIDATE], evaluation.results[label].get(BASELINE)
        before = max(own_auc, baseline.auc) if baseline else own_auc
        is_large = candidate.auc - before >= max(JUMP, JUMP_SHARE * (1 - before), ERRORS * candidate.auc_error)
        if is_large and candidate.rarer >= FEWEST_OF_A_CLASS:
            jumps[label] = candidate.auc - before
    return jumps


def all_but_perfect(evaluation: Evaluation) -> list[str]:
    """Name the labels that are predicted suspiciously well, and that no earlier model has an AUC for."""
    new = {
        label: models[CANDIDATE] for label, models in evaluation.results.items() if label not in _own_aucs(evaluation)
    }
    return [
        label
        for label, candidate in new.items()
        if candidate.rarer >= FEWEST_OF_A_CLASS and candidate.auc - ERRORS * candidate.auc_error > ALL_BUT_PERFECT
    ]


def _cleared(spec: Spec) -> set[str]:
    """Name the features that are no leak. Counters and sequences see only earlier rows."""
    return {*spec.gate.trusted, *spec.features.history_keys}


def _worths(evaluation: Evaluation, spec: Spec, label: str) -> list[Worth]:
    explanation = evaluation.explanation if label == spec.main_label else evaluation.other_explanations.get(label)
    return explanation.features if explanation else []


def _shortfall(evaluation: Evaluation) -> float:
    pairs = ((auc, evaluation.results[label].get(BASELINE)) for label, auc in _own_aucs(evaluation).items())
    return max([0, *(own_auc - now.auc - ERRORS * now.auc_error for own_auc, now in pairs if now)])


def _if(passed: bool) -> Outcome:
    return "passed" if passed else "failed"


def _enough(scores: Scores, spec: Spec) -> bool:
    return scores.rarer >= spec.holdout.min_positives


def _holdout(evaluation: Evaluation, spec: Spec) -> tuple[Outcome, str]:
    candidate, needed = evaluation.main[CANDIDATE], spec.holdout.min_positives
    detail = f"The holdout has {candidate.positives:,} positives in {candidate.rows:,} rows"
    if _enough(candidate, spec):
        return "passed", f"{detail}."
    scarce = "positives" if candidate.positives < needed else "negatives"
    return (
        "failed",
        f"{detail}: too few {scarce} to judge a model, which takes {needed} (holdout.min_positives). Gather more logs.",
    )


def _finite(evaluation: Evaluation, _: Spec) -> tuple[Outcome, str]:
    by_label = {label: models[CANDIDATE] for label, models in evaluation.results.items()}
    broken = [label for label, scores in by_label.items() if scores.rows and not math.isfinite(scores.log_loss)]
    return _if(not broken), f"Some scores for {broken[0]!r} are not numbers." if broken else "All scores are finite."


def _labels(evaluation: Evaluation, spec: Spec) -> tuple[Outcome, str]:
    """Fail if neither the baseline nor the candidate can predict a label, which means that the day is broken."""
    own_aucs = _own_aucs(evaluation)
    if not (own_aucs and BASELINE in evaluation.main and evaluation.baselines[BASELINE].vouches):
        return "skipped", "No earlier model can vouch for the labels."
    version, details = evaluation.baselines[BASELINE].version, []
    for label, own_auc in own_aucs.items():
        candidate, live = evaluation.results[label][CANDIDATE], evaluation.results[label][BASELINE]
        if candidate.rarer < FEWEST_OF_A_CLASS:
            if live.expected_rarer >= max(spec.holdout.min_positives, FEWEST_OF_A_CLASS * candidate.rarer):
                return "failed", (
                    f"The label {label} is true in {candidate.positives:,} of {candidate.rows:,} rows, where "
                    f"version {version} expects {live.mean_score * candidate.rows:,.0f}."
                )
            continue
        details.append(f"version {version} has an AUC of {live.auc:.4f} for {label}, and had {own_auc:.4f} on its own")
        recorded = evaluation.baselines[BASELINE].other_labels.get(label)
        if all(_has_lost_half(model, own_auc, recorded, len(own_aucs) - 1) for model in (candidate, live)):
            return (
                "failed",
                f"The labels do not fit the features: {details[-1]}. The candidate has {candidate.auc:.4f}.",
            )
    if not details:
        return "skipped", "No label has enough positives to tell."
    return "passed", f"The labels can be predicted: {'; '.join(details)}."


def _has_lost_half(now: Scores, own_auc: float, recorded: Scores | None, other_labels: int) -> bool:
    """`own` is given for any label but the main one. Such a label may be rare, or may never have been predictable."""
    halfway = (own_auc + 0.5) / 2
    if recorded is None:
        return now.auc + ERRORS * now.auc_error < halfway
    noise = NormalDist().inv_cdf(1 - BROKEN_FALSE_ALARMS / max(other_labels, 1)) * math.hypot(
        now.auc_error, recorded.auc_error
    )
    return own_auc >= HIGH_AUC and now.auc < min(halfway, own_auc - noise)


def _floor(evaluation: Evaluation, spec: Spec) -> tuple[Outcome, str]:
    auc, floor = evaluation.main[CANDIDATE].auc, spec.gate.min_auc
    passed = auc >= floor
    return _if(passed), f"AUC {auc:.4f} {'meets' if passed else 'is short of'} the floor of {floor:g} (gate.min_auc)."


def _leak(evaluation: Evaluation, spec: Spec) -> tuple[Outcome, str]:
    if not _own_aucs(evaluation):
        return "skipped", "No earlier model has the same labels."
    findings = [_jump(evaluation, spec, label, gain) for label, gain in implausible_jumps(evaluation).items()]
    return min(findings, key=lambda finding: finding[0] != "failed", default=("passed", "AUC has not jumped."))


def _jump(evaluation: Evaluation, spec: Spec, label: str, gain: float) -> tuple[Outcome, str]:
    jump = f"AUC for {label} has jumped by {gain:.4f}, to {evaluation.results[label][CANDIDATE].auc:.4f}"
    worths = _worths(evaluation, spec, label)
    cleared = _cleared(spec)
    if sum(worth.auc_drop for worth in worths if worth.name in cleared) >= gain / 2:
        return "passed", f"{jump}, through features that are trusted or computed from earlier rows."
    if (suspect := next((worth for worth in worths if worth.name not in cleared), None)) is None:
        return "failed", f"{jump}, and no feature explains it. If it is real, `freshrank promote` the version."
    return "failed", (
        f"{jump}, and shuffling {suspect.name!r} takes {suspect.auc_drop:.4f} away: it may give the label away. Check "
        "that its value is known before a row is shown. If it is, list it in gate.trusted, or `freshrank promote` "
        "the version."
    )


def _chance(evaluation: Evaluation, _: Spec) -> tuple[Outcome, str]:
    candidate = evaluation.main[CANDIDATE]
    margin = ERRORS * candidate.auc_error
    passed = candidate.auc - margin > 0.5
    return _if(
        passed
    ), f"AUC {candidate.auc:.4f} ± {margin:.4f} is {'' if passed else 'not '}clearly better than chance."


def _versus(evaluation: Evaluation, spec: Spec, role: Role, errors: float) -> tuple[Outcome, str]:
    baseline = evaluation.baselines.get(role)
    if baseline is None:
        return "skipped", f"There is no {'earlier model' if role == BASELINE else 'older champion'} to compare with."
    if baseline.not_compared:
        obstacle = f"Version {baseline.version} {OBSTACLES[baseline.not_compared]}, so it was not compared."
        aucs = beside_recorded(evaluation.main[CANDIDATE].auc, baseline.version, baseline.recorded_auc)
        return "skipped", " ".join(filter(None, [obstacle, baseline.detail, aucs]))
    whose = (
        f"version {baseline.version}'s" if role == BASELINE else f"the older champion, version {baseline.version}, at"
    )
    outcome, detail = _on_main_label(evaluation, spec, role, whose, errors)
    if outcome == "failed" or len(evaluation.results) == 1:
        return outcome, detail
    passed, of_others = _on_other_labels(evaluation, spec, role, whose)
    return (outcome, f"{detail} {of_others}") if passed else ("failed", of_others)


def beside_recorded(auc: float, version: int, recorded_auc: float) -> str:
    """Set a candidate's AUC beside the one that another version had on other rows."""
    if math.isnan(recorded_auc):
        return f"The candidate has an AUC of {auc:.4f}, and none is on record for version {version}."
    return f"The candidate has an AUC of {auc:.4f}, and version {version} had {recorded_auc:.4f} on its own holdout."


def _on_main_label(evaluation: Evaluation, spec: Spec, role: Role, whose: str, errors: float) -> tuple[Outcome, str]:
    baseline, metric = evaluation.main[role], spec.gate.metric
    name, subject = METRICS[metric].heading, "It" if metric == "auc" else f"Its {METRICS[metric].heading}"
    gain, margin = evaluation.main[CANDIDATE][metric] - baseline[metric], errors * baseline.error_of_gap(metric)
    if metric != "auc" and math.isnan(margin):
        return "failed", f"{name} (gate.metric) needs requests that have both classes, and the holdout has too few."
    tolerated = max(TOLERATED_DROP, margin)
    detail = f"is {gain:+.4f} ± {margin:.4f} against {whose} {baseline[metric]:.4f} on the same rows"
    if not (math.isfinite(margin) and gain >= -tolerated):
        return "failed", f"{name} {detail}, and a drop of {tolerated:.4f} is the most that passes."
    if abs(gain) > margin:
        return "passed", f"{subject} {detail}."
    return "inconclusive", f"{subject} {detail}, which is within the noise. A drop of up to {tolerated:.4f} passes."


def _on_other_labels(evaluation: Evaluation, spec: Spec, role: Role, whose: str) -> tuple[bool, str]:
    """A label that the baseline lacks has no AUC of its own, and no callers yet."""
    others = dict(list(evaluation.results.items())[1:])
    compared = {
        label: (models[CANDIDATE], models[role])
        for label, models in others.items()
        if models[CANDIDATE].rarer >= FEWEST_OF_A_CLASS and math.isfinite(models[role].auc)
    }
    comparisons = len(compared) * (len(evaluation.main) - 1)
    for label, (candidate, baseline) in compared.items():
        metric = spec.gate.metric if _enough(candidate, spec) and spec.gate.metric in baseline.gap_errors else "auc"
        errors = NormalDist().inv_cdf(1 - LABELS_FALSE_ALARMS / comparisons)
        errors *= 1 + (errors**2 + 1) / (4 * (candidate.rarer - 1))  # Student's t, for a rare label
        if drop := _clear_drop(candidate, baseline, metric, errors, TOLERATED_DROP, whose):
            return False, f"For {label}, {drop}"
    sentences = [f"It is not clearly worse for {', '.join(compared)}."] if compared else []
    if rest := [label for label in others if label not in compared]:
        sentences.append(f"These labels are new, or too rare in the holdout to compare: {', '.join(rest)}.")
    return True, " ".join(sentences)


def _clear_drop(
    candidate: Scores, baseline: Scores, metric: str, errors: float, least: float, whose: str
) -> str | None:
    """Describe the drop in the metric, unless it is within the noise or below `least`."""
    margin = errors * baseline.error_of_gap(metric)
    if math.isfinite(margin) and candidate[metric] - baseline[metric] >= -max(least, margin):
        return None
    return (
        f"{METRICS[metric].heading} is {candidate[metric]:.4f} against {whose} {baseline[metric]:.4f} on the same "
        f"rows, and a drop of {max(least, margin):.4f} is the most that passes."
    )


def _calibration(evaluation: Evaluation, spec: Spec) -> tuple[Outcome, str]:
    details, same_labels = [], _own_aucs(evaluation)
    for label, models in evaluation.results.items():
        candidate, baseline = models[CANDIDATE], models.get(BASELINE) if label in same_labels else None
        if candidate.rarer < FEWEST_OF_A_CLASS and not candidate.expected_rarer >= FEWEST_OF_A_CLASS:
            continue
        off, noise = (
            miscalibration(candidate),
            ERRORS * candidate.mean_error / (candidate.rate * (1 - candidate.rate) or math.inf),
        )
        if not _enough(candidate, spec):
            noise = max(noise, SCARCE_LABEL_ERRORS / math.sqrt(candidate.rarer + 0.5))
        drift = evaluation.drifts.get(label, Drift()).allowance(off, has_baseline=baseline is not None)
        # The day's last hours may differ from the rest. Keeping a baseline that is as far off would help nobody.
        no_worse = baseline and abs(off) <= abs(miscalibration(baseline)) + max(noise, AS_FAR_OFF)
        details.append(f"{label} is {candidate.mean_score:.4g} on average, where its rate is {candidate.rate:.4g}")
        if not (abs(off) <= math.log1p(spec.gate.max_miscalibration) + math.hypot(noise, drift) or no_worse):
            problem = f"The model is miscalibrated: its score for {details[-1]} (gate.max_miscalibration)."
            return "failed", problem + _late_labels(evaluation.drifts.get(label, Drift()))
    if not details:
        return "skipped", "No label has enough positives to tell."
    return "passed", f"The score for {'; for '.join(details)}."


def _late_labels(drift: Drift) -> str:
    if drift.shift <= MOST_DRIFT:
        return ""
    return f" The rate was {drift.rate:.4g} before the holdout. If labels come late, set logs.label_delay."


def _segments(evaluation: Evaluation, spec: Spec) -> tuple[Outcome, str]:
    metric = spec.gate.metric
    large = [
        (segment, label, models[CANDIDATE], baseline)
        for segment in evaluation.segments
        for label, models in segment.results.items()
        if (baseline := models.get(BASELINE)) and (metric == "auc" or metric in baseline.gap_errors)
        if _enough(models[CANDIDATE], spec) and baseline.units >= SEGMENT_UNITS
    ]
    if not large:
        return "skipped", "No segment has the live model's scores, and enough positives and users."
    errors = NormalDist().inv_cdf(1 - SEGMENTS_FALSE_ALARMS / len(large))
    for segment, label, candidate, baseline in large:
        if drop := _clear_drop(candidate, baseline, metric, errors, TOLERATED_SEGMENT_DROP, "the live model's"):
            value = "one of its rarer values" if segment.value is None else f"{segment.value!r:.80}"
            return "failed", f"Where {segment.column} is {value}, for {label}, {drop}"
    count = len({(segment.column, segment.value) for segment, *_ in large})
    return "passed", f"None of {count} segments is clearly worse than with the live model."
