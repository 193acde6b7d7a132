"""Held versions, against real MLflow and the embedded server, while applications go on calling."""

import hashlib
import json
import shutil
import socket
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow.parquet as pq
import pytest

from freshrank.clients.registry import Registry
from freshrank.clients.serving import CHALLENGER_ROUTE
from freshrank.errors import InputError, RefusedError
from freshrank.operations.incidents import Incidents
from freshrank.operations.retention import apply_retention
from freshrank.settings import Settings
from freshrank.state.journal import history
from freshrank.state.releases import challenger_of
from freshrank_client import Client, RankError
from freshrank_jobs.cli.predict import Prediction
from freshrank_jobs.cli.status import read_status
from freshrank_jobs.release.folder import Entry, ServingFolder
from freshrank_jobs.release.overrides import approve, reject, roll_back
from freshrank_jobs.stages.runner import run_stage
from tests.builders import make_spec, shop_rows
from tests.jobs.callers import by_grpc, by_rest, serving, steadily
from tests.jobs.pipeline import Pipeline
from tests.waiting import until

OLD = {"user": "1", "item": "2", "tags": "1|2", "price": 3.0}
FEATURES = make_spec().features.model_dump(exclude_defaults=True)
APPROVAL = {"release": {"mode": "approve"}}


@pytest.fixture(scope="module")
def server(services, tmp_path_factory):
    with serving(Settings(home=tmp_path_factory.mktemp("callers"), mlflow_uri=services.mlflow_store)) as both:
        yield both


@pytest.fixture
def pipeline(server):
    return Pipeline(server[0])


@pytest.fixture
def urls(server):
    return {"rest": server[0].serving_url, "grpc": f"grpc://{server[1]}"}


def rows(offset):
    own = shop_rows(4000, offset)
    return own.append_column("cost", own["price"])


def challenger(pipeline):
    """The version on which the state, MLflow's alias and the label must agree."""
    held, labelled = challenger_of(pipeline.workspace), pipeline.servers()[0].answering(CHALLENGER_ROUTE)
    alias = Registry(pipeline.settings, pipeline.name).aliases().get("challenger")
    (version,) = {held and held.number, alias, None if labelled == pipeline.live() else labelled}
    return version


def open_alerts(pipeline):
    return {each.alert.kind: each.alert.cause for each in Incidents.of(pipeline.settings, pipeline.name).unresolved()}


@pytest.mark.parametrize(
    ("numeric", "changes"),
    [
        pytest.param(["price", "cost"], "send cost.", id="added", marks=pytest.mark.faults),
        pytest.param(["cost"], "send cost; stop sending price.", id="renamed"),
        pytest.param([], "stop sending price.", id="dropped", marks=pytest.mark.faults),
    ],
)
def test_a_change_of_inputs_fails_no_request_through_a_hold_an_approval_and_a_rollback(
    pipeline, server, urls, numeric, changes
):
    settings, name, both = pipeline.settings, pipeline.name, OLD | {"cost": 3.0}
    pipeline.run(0, rows=rows(0))
    clients = {kind: Client(url, name, timeout=60, share=1) for kind, url in urls.items()}
    old = {
        "rest": by_rest(urls["rest"], f"{name}/labels/stable", {"instances": [OLD]}),
        "rest_unlabelled": by_rest(urls["rest"], name, {"instances": [OLD]}),
        "grpc": by_grpc(server[1], name, OLD, version_label="stable"),
        "grpc_unlabelled": by_grpc(server[1], name, OLD),
    }
    columns = {"inputs": {key: [value] for key, value in both.items()}}
    updated = {kind: lambda own=own: own.rank(both, [{"item": 2}]).version for kind, own in clients.items()}
    updated |= {label: by_rest(urls["rest"], f"{name}/labels/{label}", columns) for label in ("stable", "challenger")}
    unchanged_client = Client(urls["grpc"], name, timeout=60)
    old["client"] = lambda: unchanged_client.rank(OLD, [{"item": 2}]).version
    with pytest.raises(ValueError, match=r"Version 1 needs user\..* It does not take usr,"):
        unchanged_client.rank({"usr": "a", "tags": "1", "price": 1.0}, [{"item": 2}])
    moved = {column: both[column] for column in ("user", "item", "tags", *numeric)}

    with steadily(**updated) as moving:
        with steadily(**old) as staying:
            held = pipeline.run(1, rows=rows(1), features=FEATURES | {"numeric": numeric})
            until(lambda: updated["rest"]() == updated["grpc"]() == 2, pause=0.1)
        assert (held.outcome, pipeline.live(), challenger(pipeline)) == ("held", 1, 2)
        assert f"callers must {changes}" in open_alerts(pipeline)["held"]
        approve(settings, pipeline.spec, 2, "ann", "the callers have moved")
        assert (pipeline.live(), challenger(pipeline), open_alerts(pipeline)) == (2, None, {})
        assert pipeline.on_disk() == ["1", "2"]
        with pytest.raises(Exception, match="The inputs do not fit"):
            old["grpc"]()
        with steadily(moved=lambda: clients["grpc"].rank(moved, [{"item": 2}]).version) as finished:
            roll_back(settings, pipeline.spec, None, "ann", "clicks fell")
        assert [updated[kind]() for kind in urls] == [1, 1]
    assert [set(answers) for answers in staying.values()] == [{"answered"}, {"answered"}, {1}, {1}, {1}]
    assert [set(answers) for answers in moving.values()] == [{1, 2}, {1, 2}, {"answered"}, {"answered"}]
    assert set(finished["moved"]) == {1, 2}
    assert [call() for call in old.values()] == ["answered", "answered", 1, 1, 1]
    print({kind: answers.total() for kind, answers in (("old " + k, v) for k, v in staying.items())}, moving)


@pytest.mark.faults
@pytest.mark.parametrize(
    ("sections", "change"),
    [
        ({"features": FEATURES | {"multi": {"tags": {"separator": ","}}}}, "join the items of tags with ','"),
        ({"features": FEATURES | {"categorical": ["user", "item", "price"], "numeric": []}}, "send price as text"),
        ({"labels": {"click": "clicked", "like": "liked"}}, "read each REST prediction as an object with click, like"),
    ],
)
def test_a_change_that_would_be_misread_is_held_too_and_a_rollback_withdraws_it(pipeline, server, sections, change):
    pipeline.run(0)
    pipeline.run(1)
    own = shop_rows(4000, 2)
    with steadily(old=by_grpc(server[1], pipeline.name, OLD)) as answers:
        pipeline.run(2, rows=own.append_column("_label_like", own["_label_click"]), **sections)
        assert read_status(pipeline.settings, pipeline.spec).held.caller_changes == [change]
        roll_back(pipeline.settings, pipeline.spec, None, "ann", "clicks fell")
    assert set(answers["old"]) == {1, 2}
    assert (pipeline.live(), challenger(pipeline), pipeline.on_disk()) == (1, None, ["1"])
    assert pipeline.outcomes() == ["promoted", "rolled_back", "withdrawn"]


@pytest.mark.faults
def test_each_version_waits_for_approval_a_newer_one_takes_its_place_and_a_rejected_one_stays_out(pipeline):
    settings, spec = pipeline.settings, pipeline.spec
    assert pipeline.run(0, **APPROVAL).outcome == "held"
    assert pipeline.servers()[0].answering() is None
    for _ in range(2):
        approve(settings, spec, 1, "ann", "the first")
    second = pipeline.prepare(1, **APPROVAL)
    for _ in range(2):
        run_stage("deploy", second)
    assert (pipeline.live(), challenger(pipeline)) == (1, 2)
    third = pipeline.run(2, **APPROVAL)
    assert (third.start, third.outcome, challenger(pipeline)) == ("Went on from version 1.", "held", 3)
    assert open_alerts(pipeline)["held"].startswith("Version 3 is held. It waits for approval")
    run_stage("deploy", second)
    with pytest.raises(InputError, match=r"Version 2 is not held: it is archived\. The one that is held is version 3"):
        approve(settings, spec, 2, "ann", "too late")

    apply_retention(settings, spec, datetime.now(UTC) + timedelta(days=30))
    under_way = pipeline.prepare(3, **APPROVAL)
    approve(settings, spec, 3, "ann", "it looks fine")
    run_stage("deploy", under_way)
    assert "Version 3 went live while it trained" in challenger_of(pipeline.workspace).hold.reason
    reject(settings, spec, 4, "ann", "not today")
    with pytest.raises(RefusedError, match="ann rejected it: not today"):
        run_stage("deploy", under_way)
    assert (pipeline.live(), challenger(pipeline), pipeline.on_disk(), open_alerts(pipeline)) == (
        3,
        None,
        ["1", "3"],
        {},
    )
    assert pipeline.outcomes() == ["promoted", "archived", "promoted", "rejected"]
    assert [run.outcome for run in history(pipeline.workspace)] == ["promoted", "archived", "promoted", "rejected"]
    assert [(each.action, each.by) for each in read_status(settings, spec).overrides] == [("approve", "ann")] * 2
    assert pipeline.prepare(4, stages=["plan"]).run().plan.parent.version == 3


@pytest.mark.faults
def test_a_serving_folder_that_has_lost_the_live_version_gets_it_back_before_a_candidate_is_tried(pipeline):
    pipeline.run(0)
    (folder := ServingFolder(pipeline.settings)).configure(pipeline.name, Entry())
    until(lambda: pipeline.servers()[0].answering("") is None, pause=0.1)
    folder.prune(pipeline.name, ())
    assert pipeline.run(1, features=FEATURES | {"numeric": []}).outcome == "held"
    assert (pipeline.live(), challenger(pipeline)) == (1, 2)


@pytest.mark.faults
def test_a_backup_does_not_bring_back_a_rejected_challenger(server, tmp_path):
    pipeline = Pipeline(server[0].model_copy(update={"storage": tmp_path / "storage"}))
    pipeline.run(0)
    pipeline.run(1, **APPROVAL)
    shutil.copytree(tmp_path / "storage", tmp_path / "backup")
    reject(pipeline.settings, pipeline.spec, 2, "ann", "not today")
    restored = pipeline.settings.model_copy(update={"storage": tmp_path / "backup"})
    with pytest.raises(InputError, match="Version 2 is not held"):
        approve(restored, pipeline.spec, 2, "bob", "it looks fine")
    assert (pipeline.live(), challenger(pipeline)) == (1, None)


@pytest.fixture(scope="module")
def canary(server):
    """Version 1 is live, and version 2 is the challenger for 30% of users."""
    pipeline = Pipeline(server[0])
    logs = {"path": "/logs/{day}", "served_version": "version"}
    for offset in (0, 1):
        pipeline.run(offset, logs=logs, group="user", release={"mode": "canary", "share": 0.3})
    return pipeline


@pytest.mark.parametrize("kind", ["rest", "grpc"])
def test_the_client_splits_users_by_the_documented_hash_and_gets_the_servers_scores(canary, urls, kind):
    def expected_version(user):
        return 1 + (int(hashlib.sha256(f"{canary.name}:2:{user}".encode()).hexdigest()[:8], 16) / 2**32 < 0.3)

    candidates = [{"item": 1, "tags": [1, 2], "price": None}, {"item": np.int64(2), "tags": None, "price": 2.5, "x": 1}]
    with Client(urls[kind], canary.name, timeout=60) as client:
        rankings = [client.rank({"user": user}, candidates) for user in range(100)]
        assert not client.rank({"user": None}, candidates).is_challenger
        assert client.rank({"user": 1}, []).scores == []
        assert len(client.rank(OLD, [{}, {}]).scores) == 2
        with pytest.raises(ValueError, match="cannot take 'cheap' as price"):
            client.rank({"user": 1}, [{"item": 1, "tags": [], "price": "cheap"}])
    assert [each.version for each in rankings] == [*map(expected_version, range(100))]
    assert 15 < sum(each.is_challenger for each in rankings) < 45
    for user, ranking in enumerate(rankings[:10]):
        columns = {"user": [str(user)] * 2, "item": ["1", "2"], "tags": ["1|2", ""], "price": [np.nan, 2.5]}
        served = canary.servers()[0].predict(columns, ["click"], f"/versions/{ranking.version}")["click"]
        assert ranking.scores == pytest.approx(served, abs=1e-6)
        assert ranking.order == [1, 0]
    assert open_alerts(canary) == {}


def test_a_shadow_serves_the_live_model_and_reports_both(canary, urls, tmp_path):
    pairs = []
    with Client(urls["grpc"], canary.name, timeout=60, share=0, shadow=lambda *both: pairs.append(both)) as client:
        served = client.rank(OLD, [{"item": 2}])
    ((first, shadowed),) = pairs
    assert (first, served.version, shadowed.version) == (served, 1, 2)
    (file := tmp_path / "rows.csv").write_text("id,user,item,tags,price\n007,1,2,1|2,3\n")
    (line,) = Prediction(canary.settings, canary.spec, file, 2, ["id"]).lines()
    assert json.loads(line) == {"id": "007", "click": pytest.approx(shadowed.scores[0], abs=1e-6)}
    assert shadowed.scores != served.scores
    Prediction(canary.settings, canary.spec, file, None, ["id"]).write(tmp_path / "scores.parquet")
    assert pq.read_table(tmp_path / "scores.parquet").to_pylist() == [
        {"id": "007", "click": pytest.approx(served.scores[0])}
    ]


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_a_server_that_says_nothing_ends_in_a_timeout(scheme):
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        Client(f"{scheme}://127.0.0.1:{silent.getsockname()[1]}", "shop", timeout=0.1) as client,
        pytest.raises(RankError, match=r"Timeout|DEADLINE_EXCEEDED"),
    ):
        client.rank(OLD, [{}])
