"""From news logs to a server that ranks by ids."""

import json
from dataclasses import replace
from itertools import cycle

import numpy as np
import pyarrow.parquet as pq
import pytest

from freshrank.clients.serving import ServingClient
from freshrank.errors import FreshrankError, InputError, RefusedError
from freshrank.evaluation.results import Probe
from freshrank.periods import periods_between
from freshrank.spec import Serving, Spec
from freshrank.spec.loading import load_spec
from freshrank_jobs.context import Context
from freshrank_jobs.release import fleet as verification
from freshrank_jobs.release.overrides import approve
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate
from freshrank_jobs.stages.runner import run_stage
from tests.builders import STAGES
from tests.jobs.extracting import write
from tests.models.test_export import ops_that_the_server_lacks

pytestmark = pytest.mark.usefixtures("spark")
DAYS = periods_between("2026-01-01", "2026-01-03", hourly=False)
DESKS = [
    {
        "section": f"section{n}",
        "desk": f"desk{n % 3}",
        "staff": 10 * n,
        "beats": [f"b{n}", "all", "more"][: n % 4],
        "motto": f"News, and MORE of it: {n}" if n else None,
    }
    for n in range(11)
]


def run_stages(context, stages=STAGES):
    for stage in stages:
        context = replace(context, source=run_stage(stage, context))
    return context


class Site:
    """The simulator's spec, with a table joined to the first, and columns derived from that and from the logs."""

    def __init__(self, settings, folder):
        content = load_spec(simulate(folder / "news", Workload.NEWS, "news", DAYS, 6000, 0)).model_dump()
        content["logs"]["joins"].append({"path": write(folder / "desks.parquet", DESKS), "key": "section"})
        content["logs"]["derive"] = {"size": "coalesce(staff, -1) / 10", "odd": "user_id % 2"}
        content["features"]["categorical"] += ["desk", "odd"]
        content["features"] |= {"numeric": ["size"], "multi": {"beats": {"max_length": 2}}, "text": ["motto"]}
        content["gate"] |= {"min_auc": 0.5, "max_miscalibration": 5}
        self.spec = Spec.model_validate(content | {"model": {"embedding_dim": 4, "hidden": [8]}})
        self.context = run_stages(Context(settings, self.spec, DAYS[-1]))
        self.server, self.run = ServingClient(settings.serving_url, "news"), self.context.run()
        self.articles = {
            str(row.pop("article_id")): row for row in pq.read_table(folder / "news/articles.parquet").to_pylist()
        }

    def scores(self, signature, **inputs):
        return self.server.predict(inputs, ["click"], signature=signature)["click"]

    def whole_rows(self, user, articles):
        """What a caller has to look up and repeat for `serving_default`."""
        rows = []
        for article in articles:
            own = self.articles.get(article, {"topic": "", "section": ""})
            desk = next(
                (desk for desk in DESKS if desk["section"] == own["section"]), {"desk": "", "staff": -1, "beats": []}
            )
            joined = {"desk": desk["desk"], "size": desk["staff"] / 10, "beats": "|".join(desk["beats"])}
            joined["motto"] = desk.get("motto") or ""
            rows.append({"user_id": user, "article_id": article, "odd": "1", **own, **joined})
        return {name: [row[name] for row in rows] for name in rows[0]}

    def snapshot(self, feature):
        return pq.read_table(self.run.workspace.root / self.run.plan.snapshot / feature).to_pylist()


@pytest.fixture(scope="module")
def site(services, tmp_path_factory, spark):
    return Site(services, tmp_path_factory.mktemp("site"))


@pytest.mark.parametrize("user", ["1", "a stranger", ""])
def test_ids_alone_get_the_scores_of_whole_rows(site, user):
    articles = [*site.articles, "brand new", ""]
    ranked = site.scores("rank", user_id=user, odd="1", article_id=articles)
    assert ranked == pytest.approx(site.scores("serving_default", **site.whole_rows(user, articles)), abs=1e-6)
    assert np.std(ranked) > 0.01


def test_the_export_says_what_to_send_and_needs_only_stock_ops(site):
    interface = json.loads((site.run.export.folder / "assets.extra/freshrank.json").read_text())
    assert list(interface["signatures"]["rank"]) == ["user_id", "article_id", "odd"]
    assert interface["features_as_of"] == "2026-01-04T00:00:00Z"
    assert not ops_that_the_server_lacks(site.run.export.folder)


def test_a_request_may_have_no_candidates_but_not_unequally_many(site):
    assert site.scores("rank", user_id="1", odd="1", article_id=[]) == []
    with pytest.raises(FreshrankError, match="a value for each row, or one for all"):
        site.scores("rank", user_id=["1", "3"], odd="1", article_id=["1", "2", "3"])
    with pytest.raises(FreshrankError, match="a value for each row"):
        site.scores("serving_default", **site.whole_rows("1", ["1", "2"]) | {"user_id": ["1"]})


def test_a_caller_can_send_a_new_items_attributes_and_a_fresher_history(site):
    def overriding(articles, **sent):
        nothing = dict.fromkeys(["topic", "section", "desk", "beats", "motto", "recent"], "") | {"size": float("nan")}
        return site.scores("rank_overriding", user_id="1", odd="1", article_id=articles, **nothing | sent)

    articles = ["100", "101", "new"]
    bundled = site.scores("rank", user_id="1", odd="1", article_id=articles)
    assert overriding(articles) == pytest.approx(bundled, abs=1e-6)
    site.articles["new"] = {"topic": "topic13", "section": "section1"}
    sent = overriding(articles, topic=["", "", "topic13"], section=["", "", "section1"])
    assert sent == pytest.approx(site.scores("serving_default", **site.whole_rows("1", articles)), abs=1e-6)
    assert abs(sent[2] - bundled[2]) > 1e-4
    del site.articles["new"]
    for beats in (["", "b1|b2|b3", "|"], ["b5"]):
        rows = site.whole_rows("1", articles) | {"size": [7.0] * 3}
        rows["beats"] = [sent or own for sent, own in zip(cycle(beats), rows["beats"])]
        assert overriding(articles, beats=beats, size=7.0) == pytest.approx(
            site.scores("serving_default", **rows), abs=1e-6
        )
    history = [row["item"] for row in site.snapshot("recent") if row["ids"]["user_id"] == "1"]
    assert overriding(articles, recent="|".join(history)) == pytest.approx(bundled, abs=1e-6)
    assert overriding(articles, recent=site.articles["100"]["topic"])[0] != pytest.approx(bundled[0], abs=1e-4)


def test_the_limit_on_candidates_holds_with_overrides_too(site):
    nothing = dict.fromkeys(["topic", "section", "desk", "beats", "motto", "recent"], "") | {"size": float("nan")}
    with pytest.raises(FreshrankError, match="A request may have 10,000 candidates"):
        site.scores("rank_overriding", user_id="1", odd="1", article_id=["100"] * 10_001, **nothing)


def test_a_release_refuses_a_rank_score_that_is_off_by_two_hundred_thousandths(site):
    probe = site.run.require(Probe)
    assert [len(values) for values in probe.rank[0].inputs.values()] == [1, 50, 50]
    verification.compare_scores(site.server, 1, probe)
    probe.rank[-1].scores["click"][-1] += 2e-5
    with pytest.raises(RefusedError, match=r"Train/serve skew.* a candidate of `rank`"):
        verification.compare_scores(site.server, 1, probe)


def test_what_is_too_large_to_carry_is_refused_before_training_and_can_be_sent_instead(site):
    def context(**serving):
        return replace(site.context, source="", spec=site.spec.model_copy(update={"serving": Serving(**serving)}))

    with pytest.raises(InputError, match=r"more features than the 1e-06 GB.*: topic, section.* serving.sent"):
        run_stages(context(max_bundle_gb=1e-6, sent=["beats"]), ["extract"])
    with pytest.raises(InputError, match=r"more features than the 2e-05 GB.*: taste, .* serving.sent"):
        run_stages(context(max_bundle_gb=2e-5), ["extract", "check", "plan"])
    articles = list(site.articles)[-40:]
    bundled = site.scores("rank", user_id="1", odd="1", article_id=articles)
    run_stages(context(max_bundle_gb=2e-5, sent=["taste", "recent"]))
    assert site.server.answering() == 1
    approve(site.context.settings, site.spec, 2, "ann", "the callers send them now")
    assert site.server.answering() == 2
    as_of = np.datetime64("2026-01-04")
    tastes = {
        row["ids"]["section"]: [
            (as_of - np.datetime64(row["first_seen"].replace(tzinfo=None))) / np.timedelta64(1, "h"),
            row["impressions_7d"],
            row["click_count_7d"],
        ]
        for row in site.snapshot("taste")
        if row["ids"]["user_id"] == "1"
    }
    from_a_store = {
        "taste": [tastes.get(site.articles[article]["section"], [np.nan, 0, 0]) for article in articles],
        "recent": "|".join(row["item"] for row in site.snapshot("recent") if row["ids"]["user_id"] == "1"),
    }
    sent = site.scores("rank", user_id="1", odd="1", article_id=articles, **from_a_store)
    assert sent == pytest.approx(bundled, abs=1e-5)


def test_a_spec_that_asks_for_nothing_goes_on_without_a_large_table(settings, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("freshrank_jobs.extract.bundle.UNASKED_GB", 1e-6)
    spec = load_spec(simulate(tmp_path / "feed", Workload.FEED, "feed", DAYS[:1], 1000, 0))
    assert run_stages(Context(settings, spec, DAYS[0]), ["extract"]).dataset().joined_tables is None
    assert "Set serving.max_bundle_gb" in caplog.text
    asking = spec.model_copy(update={"serving": Serving(max_bundle_gb=2)})
    assert run_stages(Context(settings, asking, DAYS[0]), ["extract"]).dataset().joined_tables
