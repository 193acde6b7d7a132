"""An application ranks with the client, users click, and its logs go through every stage, day after day."""

from contextlib import suppress
from dataclasses import replace

import mlflow
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from freshrank.errors import RefusedError
from freshrank.evaluation.gate import Verdict
from freshrank.operations.incidents import Incidents
from freshrank.periods import shifted
from freshrank.state.journal import recent_quality
from freshrank.state.releases import ReleaseLog, challenger_of
from freshrank.state.runs import Versions
from freshrank_client import Client
from freshrank_jobs.context import Context
from freshrank_jobs.release.overrides import reject
from freshrank_jobs.stages.runner import run_stage
from tests.builders import DAY, STAGES, make_spec

pytestmark = pytest.mark.usefixtures("spark")
USERS, CANDIDATES, SHOWN, ITEMS = 250, 48, 16, 20
APPEAL = np.linspace(-1, 1, ITEMS)


class Shop:
    """A click depends on the item and on its price. A model that knows both fills the few places better."""

    def __init__(self, pipeline, folder):
        self.pipeline, self.folder, self.offset = pipeline, folder, -1

    def day(self, price_unit=1, appeal=APPEAL, logged_as=None, **sections):
        """Serve a day, and then run it. Return the outcome of each version."""
        self.offset += 1
        day, rng, settings = shifted(DAY, self.offset), np.random.default_rng(self.offset), self.pipeline.settings
        logged = []
        with Client(settings.serving_url, self.pipeline.name, timeout=60) as client:
            for user in rng.integers(0, 5 * USERS, USERS).tolist():
                items, prices = rng.integers(0, ITEMS, CANDIDATES), rng.lognormal(2, 1, CANDIDATES)
                asked = [{"item": item, "price": price_unit * price} for item, price in zip(items, prices, strict=True)]
                ranking = client.rank({"user": user}, asked) if self.offset else None
                time = np.datetime64(day, "s") + rng.integers(86_400)
                for at in (ranking.order if ranking else range(CANDIDATES))[:SHOWN]:
                    chance = 1 / (1 + np.exp(1.5 - appeal[items[at]] + 0.9 * (np.log(prices[at]) - 2)))
                    row = {"at": time.item(), "user": user, "item": items[at], "price": prices[at]}
                    served = (
                        {
                            "version": (logged_as or {}).get(ranking.version, ranking.version),
                            "score": round(ranking.scores[at], 4),
                        }
                        if ranking
                        else {}
                    )
                    logged.append(row | {"clicked": rng.random() < chance, "version": None, "score": None} | served)
        pq.write_table(pa.Table.from_pylist(logged), self.folder / f"{day}.parquet")
        logs = {"path": f"{self.folder}/{{day}}.parquet", "time": "at"}
        spec = make_spec(
            name=self.pipeline.name,
            logs=logs | {"served_version": "version", "served_score": "score"},
            group="user",
            features={"categorical": ["item"], "numeric": ["price"], "wide_crosses": []},
            model={"kind": "wide"},
            checks={"ignore": ["label_rate", "drift"]},
            **{"gate": {"min_auc": 0.5, "max_miscalibration": 2}} | sections,
        )
        context = Context(settings, spec, day)
        with suppress(RefusedError):
            for stage in STAGES:
                context = replace(context, source=run_stage(stage, context))
        return self.pipeline.outcomes()

    @property
    def quality(self):
        return recent_quality(self.pipeline.workspace)[-1]

    def alerts(self):
        found = Incidents.of(self.pipeline.settings, self.pipeline.name).unresolved()
        return {each.alert.kind: each.alert.cause for each in found}


CANARY = {"mode": "canary", "share": 0.5}
# With these rates a model learns nothing.
UNTRAINED = {"learning_rate": 1e-30, "embedding_rate": 1e-30}


def pass_everything(monkeypatch):
    """This stands for a loss that the holdout does not show."""
    monkeypatch.setattr("freshrank_jobs.stages.gate.judge", lambda *_: Verdict(checks=[]))


@pytest.fixture
def shop(pipeline, tmp_path):
    return Shop(pipeline, tmp_path)


def test_a_better_challenger_is_promoted_before_the_days_training_which_goes_on_from_it(shop, monkeypatch):
    with monkeypatch.context() as patch:
        pass_everything(patch)
        shop.day(train=UNTRAINED, release=CANARY)
    for _ in range(5):
        outcomes = shop.day(train={"learning_rate": 0.03}, release=CANARY)
        print(shop.quality.sentences)
        if shop.pipeline.live() != 1:
            break
    live = ReleaseLog(shop.pipeline.workspace).live
    assert (live.by, outcomes[-2:]) == ("the canary", ["promoted", "held"])
    assert "clearly better than version 1" in live.reason
    assert mlflow.get_run(shop.pipeline.registered()[-1].run_id).data.params["lineage.parent"] == str(live.version)
    assert shop.alerts() == {}


def test_a_challenger_that_passed_the_gate_and_is_worse_on_real_clicks_is_withdrawn(shop, monkeypatch):
    shop.day(train={"learning_rate": 0.03}, release=CANARY)
    pass_everything(monkeypatch)
    for _ in range(5):
        outcomes = shop.day(train=UNTRAINED | {"full_every": "1d"}, release=CANARY)
        print(shop.quality.sentences)
        if "withdrawn" in outcomes:
            break
    assert (shop.pipeline.live(), outcomes[-2:]) == (1, ["withdrawn", "held"])
    assert "clearly worse than version 1" in shop.alerts()["withdrawn"]
    assert challenger_of(shop.pipeline.workspace).hold.challengers == [len(outcomes)]


def test_evidence_passes_to_the_next_days_challenger_and_a_tie_goes_to_the_fresher_model(shop):
    release, rate = CANARY | {"trial": "2d"}, {"learning_rate": 0.03}
    for _ in range(3):
        outcomes = shop.day(train=rate, release=release)
    assert outcomes == ["promoted", "archived", "held"]
    assert shop.day(train=rate, release=release) == ["promoted", "archived", "promoted", "held"]
    readout = shop.quality.readout
    assert (readout.looks, readout.challengers, readout.call) == (2, [2, 3], None)
    assert Versions(shop.pipeline.workspace).get(3).reason.endswith("Its canary of 2d is over.")
    assert [each.differing for each in shop.quality.skews] == [0, 0]


def test_logs_that_a_predecessor_served_count_and_a_recipe_that_was_rejected_does_not_go_live_on_a_tie(shop):
    sections = {"train": {"learning_rate": 0.03}, "release": CANARY | {"trial": "1d"}}
    shop.day(**sections)
    shop.day(**sections)
    reject(shop.pipeline.settings, shop.pipeline.spec, 2, "ann", "not this one")
    shop.day(**sections)
    shop.day(**sections)
    assert shop.day(logged_as={4: 3}, **sections) == ["promoted", "rejected", "archived", "archived", "held"]
    assert (shop.quality.readout.looks, shop.quality.readout.call) == (2, None)
    assert [each.version for each in shop.quality.skews] == [1, 3]


def test_a_caller_that_sends_cents_raises_the_skew_alert_until_it_is_mended_and_a_fall_in_quality_pages(shop):
    rate = {"learning_rate": 0.03}
    shop.day(train=rate)
    shop.day(train=rate, price_unit=100)
    print(shop.alerts())
    assert "version 1 served another score than it gives the logged features" in shop.alerts()["skew"]
    shop.day(train=rate)
    assert (shop.alerts(), shop.quality.skews[0].rows, shop.quality.skews[0].differing) == ({}, USERS * SHOWN, 0)

    logged = pq.read_table(shop.folder / f"{shop.quality.day}.parquet").to_pydict()
    assert shop.quality.auc == pytest.approx(roc_auc_score(logged["clicked"], logged["score"]), abs=2e-4)
    (run,) = mlflow.search_runs(experiment_names=[f"{shop.pipeline.name}.live"], output_format="list")
    skews = [point.value for point in mlflow.MlflowClient().get_metric_history(run.info.run_id, "live.skew")]
    assert skews == [pytest.approx(1, abs=0.05), 0]
    report = mlflow.artifacts.load_text(f"runs:/{shop.pipeline.registered()[-1].run_id}/report.html")
    assert "Logged scores that differ from recomputed ones" in report

    shop.day(train=rate)
    assert shop.alerts() == {}
    shop.day(train=rate, appeal=-APPEAL)
    assert "is usual" in shop.alerts()["live-quality"]
