"""The rule that decides whether a candidate may go live: a pure function of its evaluation."""

import math

from freshrank.spec import Spec
from freshrank.storage import Document, Value

ALWAYS_TOLERATED_DROP = 0.002


class Scores(Value):
    """One model on one label."""

    auc: float
    log_loss: float
    mean_score: float


class Comparison(Value):
    """The rival on the candidate's holdout."""

    version: int
    scores: dict[str, Scores] | None  # None when it was built on other features, labels or network code
    standard_error: float = math.nan  # of the difference in AUC on the main label


class Evaluation(Document):
    rows: int
    positives: dict[str, int]
    candidate: dict[str, Scores]
    rival: Comparison | None


class Check(Value):
    name: str
    passed: bool
    detail: str


class Verdict(Document):
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def reason(self) -> str:
        """What every check found if all passed, and otherwise the first that did not."""
        failed = [check for check in self.checks if not check.passed]
        return " ".join(check.detail for check in failed[:1] or self.checks)


def judge(evaluation: Evaluation, spec: Spec) -> Verdict:
    """Each comparison is written so that a NaN fails it."""
    return Verdict(checks=[check(evaluation, spec) for check in (_holdout, _finite, _floor, _rival)])


def _holdout(evaluation: Evaluation, spec: Spec) -> Check:
    positives, needed = evaluation.positives[spec.main_label], spec.holdout.min_positives
    detail = f"The holdout has {positives:,} positives in {evaluation.rows:,} rows"
    passed = min(positives, evaluation.rows - positives) >= needed
    if not passed:
        scarce = "positives" if positives < needed else "negatives"
        detail += f": too few {scarce} to judge a model, which takes {needed} (holdout.min_positives). Gather more logs"
    return Check(name="holdout", passed=passed, detail=f"{detail}.")


def _finite(evaluation: Evaluation, _: Spec) -> Check:
    broken = [label for label, scores in evaluation.candidate.items() if not math.isfinite(scores.log_loss)]
    detail = f"Some scores for {broken[0]!r} are not numbers." if broken else "All scores are finite."
    return Check(name="finite", passed=not broken, detail=detail)


def _floor(evaluation: Evaluation, spec: Spec) -> Check:
    auc, floor = evaluation.candidate[spec.main_label].auc, spec.gate.min_auc
    passed = auc >= floor
    detail = f"AUC {auc:.4f} {'meets' if passed else 'is short of'} the floor of {floor:g} (gate.min_auc)."
    return Check(name="floor", passed=passed, detail=detail)


def _rival(evaluation: Evaluation, spec: Spec) -> Check:
    rival = evaluation.rival
    if rival is None:
        return Check(name="rival", passed=True, detail="There is no earlier model to compare with.")
    if rival.scores is None:
        detail = f"Version {rival.version} has other features, labels or network code, so it was not compared."
        return Check(name="rival", passed=True, detail=detail)
    theirs = rival.scores[spec.main_label].auc
    gain = evaluation.candidate[spec.main_label].auc - theirs
    tolerated = max(ALWAYS_TOLERATED_DROP, 2 * rival.standard_error)
    passed = math.isfinite(rival.standard_error) and gain >= -tolerated
    detail = f"That is {gain:+.4f} against version {rival.version}'s {theirs:.4f} on the same rows."
    if not passed:
        detail = (
            f"AUC is {gain:+.4f} against version {rival.version}'s {theirs:.4f} on the same rows, "
            f"and a drop of {tolerated:.4f} is the most that passes."
        )
    return Check(name="rival", passed=passed, detail=detail)
