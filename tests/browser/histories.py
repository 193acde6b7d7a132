"""Pipelines' histories, written straight into the state."""

from datetime import UTC, datetime, timedelta

import numpy as np

from freshrank.evaluation.gate import judge
from freshrank.evaluation.live_quality import LiveQuality
from freshrank.evaluation.results import BaselineInfo, Evaluation, Explanation, Worth
from freshrank.labels.metrics import Scores
from freshrank.lifecycle.versions import Lineage, Release, Version
from freshrank.periods import end_of, period_before, shifted
from freshrank.state.journal import RunSummary
from freshrank.state.releases import Hold, ReleaseLog, begin_hold
from freshrank.state.runs import Registration, Run, Training, Versions
from freshrank.state.workspace import open_workspace
from tests.builders import described_day, make_spec, plan_for

YESTERDAY = period_before(datetime.now(UTC), "UTC", hourly=False)
SECONDS = {"extract": 41, "check": 3, "monitor": 9, "plan": 2, "train": 64, "evaluate": 18, "register": 7, "deploy": 12}
WORTH = {"item": 0.142, "user": 0.061, "<b>tags</b>": 0.013, "price": 0.001}


def scores(auc):
    figures = {"rows": 9000, "positives": 900, "units": 9000, "rate": 0.1, "mean_score": 0.1, "log_loss": 0.3}
    return Scores(auc=auc, auc_error=0.003, gap_error=0.001, mean_error=0.001, **figures)


class History:
    """One version a day up to yesterday, each of which has gone live unless it is `refused` or `held`."""

    def __init__(self, settings, name, runs, refused=(), held=None):
        self.name, self.spec, self.workspace = name, make_spec(name=name), open_workspace(settings, name)
        settings.pipelines.mkdir(parents=True, exist_ok=True)
        (settings.pipelines / f"{name}.yaml").write_text(self.spec.model_dump_json(exclude_defaults=True))
        self.days, self._chance = [shifted(YESTERDAY, back) for back in range(1 - runs, 1)], np.random.default_rng(0)
        with self.workspace.transaction():
            for number, day in enumerate(self.days, 1):
                self._add(number, day, "refused" if number in refused else "held" if number == held else "promoted")

    def override(self, action, version, reason):
        ours = Versions(self.workspace).get(version)
        release = Release(action=action, version=version, day=ours.day, run=ours.run, by="ann", reason=reason)
        ReleaseLog(self.workspace).add(release)

    def _add(self, number, day, outcome):
        workspace, live = self.workspace, ReleaseLog(self.workspace).live
        plan = plan_for(self.spec, [described_day(day, 10, 10_000, 1000)], Lineage())
        run, began = Run(workspace, plan.run_name), end_of(day, "UTC")
        before, gain = (
            self._chance.normal(0.78, 0.004),
            -0.02 if outcome == "refused" else self._chance.normal(0.003, 0.001),
        )
        worths = [Worth(name=name, auc_drop=drop, low=drop - 0.004, high=drop + 0.004) for name, drop in WORTH.items()]
        evaluation = Evaluation(
            baselines={"baseline": BaselineInfo(version=live.version, own_auc=0.78)} if live else {},
            results={"click": {"candidate": scores(before + gain)} | ({"baseline": scores(before)} if live else {})},
            explanation=Explanation(rows=9000, auc=before, features=worths, worst_slices=[]),
        )
        verdict = judge(evaluation, self.spec)
        figures = {"steps": 1, "passes": 1, "loss": 1, "keys": 1, "input_wait": 0, "gpu_busy": 0, "device": "CPU"}
        training = Training(rows=plan.train_rows, rows_per_second=2000, **figures)
        for document in (
            plan,
            evaluation,
            verdict,
            training,
            Registration(version=number, page="/experiments/1/runs/a"),
        ):
            run.put(document)
        ending = {
            "outcome": outcome,
            "reason": verdict.reason,
            "run": run.name,
            "version": number,
            "auc": before + gain,
        }
        workspace.documents.put(f"{day}/{began:%Y%m%dT%H%M%S%f}-plan-0", RunSummary(day=day, seconds=SECONDS, **ending))
        version = Version(number, day, run.name, "refused" if outcome == "refused" else "passed", verdict.reason)
        Versions(workspace).add(version)
        if live:
            workspace.documents.put(
                day, LiveQuality(day=day, revision="r", version=live.version, scores=scores(before))
            )
        if outcome == "held":
            begin_hold(
                workspace,
                version,
                Hold(reason="Callers must send `age`.", changes=["send `age`"], challengers=[number]),
            )
        elif outcome == "promoted":
            made = {"by": "the gate", "reason": verdict.reason, "at": began + timedelta(seconds=1)}
            ReleaseLog(workspace).add(Release(action="release", version=number, day=day, run=run.name, **made))
