from math import nan

import pytest

from freshrank.gate import Comparison, Evaluation, Scores, judge
from tests.builders import make_spec


def scores(auc, log_loss=0.3):
    return {"click": Scores(auc=auc, log_loss=log_loss, mean_score=0.1)}


def rival(auc, error=0.0005):
    return Comparison(version=7, scores=scores(auc), standard_error=error)


@pytest.mark.parametrize(
    ("candidate", "positives", "against", "passes", "says"),
    [
        (scores(0.7), 100, None, True, "no earlier model"),
        (scores(0.6), 50, None, True, "meets the floor"),
        (scores(0.599), 100, None, False, "short of the floor of 0.6"),
        (scores(0.9), 49, None, False, "too few positives"),
        (scores(0.9), 951, None, False, "too few negatives"),
        (scores(nan), 100, None, False, "AUC nan"),
        (scores(0.7, log_loss=nan), 100, None, False, "not numbers"),
        (scores(0.7), 100, rival(0.69), True, "+0.0100 against version 7"),
        (scores(0.7), 100, rival(0.7015), True, "-0.0015"),
        (scores(0.7), 100, rival(0.703), False, "a drop of 0.0020 is the most"),
        (scores(0.7), 100, rival(0.707, error=0.004), True, "-0.0070"),
        (scores(0.7), 100, rival(0.709, error=0.004), False, "a drop of 0.0080 is the most"),
        (scores(0.7), 100, rival(nan), False, "nan"),
        (scores(0.7), 100, rival(0.6, error=nan), False, "version 7"),
        (scores(0.7), 100, Comparison(version=7, scores=None), True, "was not compared"),
    ],
)
def test_verdicts(tmp_path, candidate, positives, against, passes, says):
    Evaluation(rows=1000, positives={"click": positives}, candidate=candidate, rival=against).write(tmp_path / "e")
    verdict = judge(Evaluation.read(tmp_path / "e"), make_spec(gate={"min_auc": 0.6}))
    assert verdict.passed is passes
    assert says in verdict.reason
