import json
import re
import socket
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from freshrank.errors import FreshrankError, InputError
from freshrank.operations.service_checks import report
from freshrank.periods import shifted
from freshrank.spec.loading import load_spec
from freshrank.spec.logs import Expand
from freshrank.state.journal import history
from freshrank_jobs.cli.check import check_spec
from freshrank_jobs.cli.init import drafted_spec
from freshrank_jobs.context import Context
from freshrank_jobs.onboarding.preview import Preview
from freshrank_jobs.onboarding.services import checks_of_services
from freshrank_jobs.onboarding.times import path_pattern
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate
from freshrank_jobs.spark import local_session
from freshrank_jobs.stages.runner import run_stage
from tests.builders import DAY, STAGES, make_spec
from tests.jobs.extracting import SIMPLE, numbered, write
from tests.strangers import SHAPES
from tests.terminal import Terminal


def init(settings, folder, path, label, **told):
    (folder / "spec.yaml").write_text(text := drafted_spec(settings, path, label, told))
    return load_spec(folder / "spec.yaml"), text


@pytest.mark.usefixtures("spark")
@pytest.mark.parametrize("shape", SHAPES)
def test_a_drafted_spec_fits_the_logs_and_is_promoted_as_it_is(services, tmp_path, shape):
    (folder := tmp_path / shape.__name__).mkdir()
    stranger = shape(folder)
    spec, text = init(services, tmp_path, stranger.path, stranger.label)
    assert spec.logs.model_dump(include=set(stranger.logs)) == stranger.logs
    assert spec.features.model_dump(exclude_defaults=True, exclude={"counters", "sequences"}) == stranger.features
    for name, reason in stranger.left_out.items():
        assert re.search(rf"# Left out, because .*{reason}.*: {name}$", text, re.MULTILINE)

    context = Context(services, spec, re.search(r"--day (\S+)", text)[1])
    for stage in STAGES:
        context = replace(context, source=run_stage(stage, context))
    (run,) = history(context.workspace)
    assert (run.outcome, run.rows.rejected) == ("promoted", stranger.rejected)
    assert run.auc > 0.68


def test_amounts_are_told_from_ids_and_probabilities_are_left_out(settings, tmp_path):
    rng = np.random.default_rng(0)
    item, popular = rng.integers(0, 800, 30_000), np.minimum(rng.zipf(1.3, 30_000), 10**6)
    chance = 1 / (1 + np.exp(1 - rng.normal(size=800)[item] - rng.normal(size=10**6 + 1)[popular]))
    amounts = {
        "inverse_share": rng.choice(np.geomspace(1, 5000, 40).astype(int), len(item)),
        "money": rng.lognormal(20, 1.5, len(item)).astype(int),
        "reach": (rng.pareto(0.8, 800) * 50).astype(int)[item],
        "heavy_tail": (rng.pareto(1.1, len(item)) * 3).astype(int),
        "light_tail": rng.geometric(0.3, len(item)),
    }
    ids = {
        "dense": item,
        "hashed": rng.integers(2**40, size=800)[item],
        "by_popularity": popular,
        "in_digits": rng.geometric(0.01, len(item)).astype(str),
    }
    (tmp_path / "shop").mkdir()
    table = pa.table(amounts | ids | {"p_click": chance, "clicked": rng.random(len(item)) < chance})
    pq.write_table(table, log := tmp_path / "shop/train.parquet")
    spec, text = init(settings, tmp_path, str(log), "clicked")
    assert (spec.name, spec.features.numeric, spec.features.categorical) == ("shop", list(amounts), list(ids))
    guesses = re.search(r"Check these guesses(.*)Left out", text, re.DOTALL)[1]
    assert all(name in guesses for name in amounts | ids)


@pytest.mark.parametrize("name", ["log.parquet", "log.jsonl", "log.csv"])
def test_lists_of_items_shown_and_clicked_are_expanded(settings, tmp_path, name):
    shown = [[f"i{(n + step * 7) % 40}" for step in range(5)] for n in range(300)]
    rows = [
        {
            "request": f"r{n}",
            "user": f"u{n % 9}",
            "tags": list("abcdefg"[n % 5 :][: n % 3]),
            "slate": own,
            "taps": own[n % 4 :][: n % 3],
        }
        for n, own in enumerate(shown)
    ]
    spec, text = init(settings, tmp_path, write(tmp_path / name, rows), "taps")
    assert (spec.logs.expand, spec.labels) == (Expand(shown="slate", clicked="taps"), {"clicked": "clicked"})
    assert spec.features.categorical == ["user", "item", "position"]
    assert "About 1,500 rows a day" in text
    assert Preview.of(spec, DAY, None).tally.kept == 1500


def test_guesses_about_text_and_times_are_written_into_the_spec(settings, tmp_path):
    cities = ["北京市朝阳区", "上海市浦东新区", "广州市天河区"]
    lines = (f"{46091 + n / 50},{cities[n % 3]},{n % 2}\n" for n in range(100))
    (log := tmp_path / "log.csv").write_text("date,city,clicked\n" + "".join(lines), encoding="gbk")
    spec, text = init(settings, tmp_path, str(log), "clicked")
    assert (spec.logs.time_format, f"--day {shifted(DAY, 1)}" in text) == ("spreadsheet", True)
    assert next(Preview.of(spec, DAY, None).first_rows(1))["city"] == cities[0]


@pytest.mark.usefixtures("spark")
@pytest.mark.parametrize(
    "label",
    [
        "n >= 10",
        "n % 3 = 0 AND NOT user = 'u1'",
        "user IN ('u1', 'u2') OR `n` BETWEEN 3 AND 4",
        "n = '3'",
        "abs(n) / 4 > 1",
    ],
)
def test_a_condition_means_the_same_to_init_as_to_a_run(settings, tmp_path, label):
    spec, text = init(
        settings, tmp_path, write(tmp_path / "log.csv", numbered(20, other="a") + numbered(20, other="b")), label
    )
    assert f"in {Preview.of(spec, DAY, lambda: local_session(settings, 0)).label_rates()['label']:.2%} of which" in text


def test_a_plain_spec_is_drafted_checked_and_refused_without_spark(tmp_path):
    log, freshrank = write(tmp_path / "log.csv", numbered(20)), Terminal(tmp_path)
    freshrank.environment["JAVA_HOME"] = str(tmp_path)
    (spec := tmp_path / "spec.yaml").write_text(
        freshrank("init", log, "--label", "n > 4").stdout.replace("n > 4", "m > 4")
    )
    for command in ("check", "run"):
        assert "no column 'm'" in freshrank(command, spec, "--day", DAY, expect=2).stderr


def test_flags_settle_what_cannot_be_told(settings, tmp_path):
    lines = (f"{n % 2} 0{n % 9 + 1}/03/2026 u{n % 7} 1,{n % 50:03}\n" for n in range(200))
    (log := tmp_path / "log").write_text("".join(lines))
    told = {"delimiter": " ", "columns": ["y", "on", "who", "cost"]}
    with pytest.raises(InputError, match=r"log, the column 'on' .* '01/03/2026'.* --time-format 'd/M/yyyy' or"):
        init(settings, tmp_path, str(log), "y", **told)
    with pytest.raises(InputError, match=r"log, the column 'cost' .* '1,000'.* --decimal"):
        init(settings, tmp_path, str(log), "y", time_format="d/M/yyyy", **told)
    spec, text = init(settings, tmp_path, str(log), "y", time_format="d/M/yyyy", decimal=".", **told)
    assert (spec.logs.time, spec.features.columns, spec.train.history) == ("on", ["who", "cost"], "all")
    assert "--day 2026-03-09" in text


@pytest.mark.usefixtures("spark")
def test_epochs_are_found_without_a_header_and_hashes_are_not_taken_for_them(settings, tmp_path):
    lines = (f"{n % 2}::{10**9 + n % 23 * 30_000_000}::{1365033600 + n * 864}\n" for n in range(200))
    (log := tmp_path / "log").write_text("".join(lines))
    spec, text = init(settings, tmp_path, str(log), "c0")
    assert (spec.logs.time, spec.features.categorical) == ("c2", ["c1"])
    assert "--day 2013-04-05" in text


@pytest.mark.usefixtures("spark")
def test_init_reads_days_of_hourly_logs_and_says_what_it_guessed(settings, tmp_path):
    for hour in range(10):
        rows = [{"Was Clicked?": n % 2, "Kunde": n % 19, "user_id": n % 17, "Slot Pos": n % 5 + 1} for n in range(60)]
        write(tmp_path / f"logs/{DAY}/hour={hour:02}/a.csv", rows)
    spec, text = init(settings, tmp_path, str(tmp_path / "logs"), "Was Clicked?")
    assert "Drafted from 600 rows" in text
    assert re.search(r"# Check these guesses.*: Kunde$", text, re.MULTILINE)
    assert list(spec.labels) == ["Was_Clicked"]
    assert spec.features.training_only == {"Slot Pos": 1}


@pytest.mark.usefixtures("spark")
@pytest.mark.parametrize(
    ("label", "told", "message"),
    [
        ("clickd", {}, "Did you mean 'clicked'"),
        ("n", {}, "true or false in only 2 of the first 20 rows"),
        ("n > 99", {}, "false in all of the first 20 rows"),
        ("clicked", {"time": "user"}, "'user' has values such as 'u0'"),
        ("clicked", {"decimal": ";"}, "--decimal: "),
    ],
)
def test_init_explains_a_wrong_argument(settings, tmp_path, label, told, message):
    with pytest.raises(InputError, match=message):
        init(settings, tmp_path, write(tmp_path / "log.csv", numbered(20)), label, **told)


@pytest.mark.parametrize(
    ("files", "pattern"),
    [
        (["2026-01-01/hour=05/a", "2026-01-02/hour=06/b"], "/{day}/hour={hour}"),
        (["feed-2026-01-01-part1.csv", "feed-2026-01-02-part2.csv"], "/feed-{day}-part*"),
        (["eu/2026-01-01/a", "us/2026-01-01/a"], "/*/{day}"),
        (["a.csv", "b.csv"], ""),
        (["y=2026/m=1/d=9/a", "y=2026/m=1/d=10/a"], "/y={year}/m={month}/d={day}"),
        (["eu/2026/01/31/05/a", "us/2026/01/31/06/a"], "/*/{year}/{month}/{day}"),
        (["dt=20260130/a", "dt=20260131/a"], "/dt={year}{month}{day}"),
    ],
)
def test_days_are_found_in_paths(tmp_path, files, pattern):
    for file in files:
        write(tmp_path / file, numbered(1))
    assert path_pattern(str(tmp_path)) == f"{tmp_path}{pattern}"


@pytest.mark.usefixtures("spark")
def test_check_shows_days_rows_labels_and_features_and_stores_nothing(settings, tmp_path, capsys):
    for day in ("2026-03-01", DAY):
        write(tmp_path / f"{day}.csv", [*numbered(20), *numbered(1, n="[red]"), *numbered(5, n="", user="[b]")])
    spec = make_spec(logs={"path": f"{tmp_path}/{{day}}.csv", "where": "user != 'u6'"}, **SIMPLE)
    check_spec(settings, spec, None)
    shown = " ".join(capsys.readouterr().out.split())
    for part in (
        f"Days: 2, from 2026-03-01 to {DAY}",
        f"All 26 rows of {DAY}: 23 kept, 2 filtered, 1 unusable",
        "has '[red]' in n",
        "click 47.83%",
        '{"user": "u0", "n": 0.0, "click": 0}',
        '{"instances": [{"user": "u0", "n": 0.0}]}',
        "user categorical 0.0% 7 values, most often '[b]'",
        "n numeric 21.7% least 0",
    ):
        assert part in shown
    assert not (settings.storage / "shop/records").exists()
    with pytest.raises(InputError, match=r"No day of logs is at .*/typo/\{day\}"):
        check_spec(settings, make_spec(logs={"path": f"{tmp_path}/typo/{{day}}"}, **SIMPLE), None)
    with pytest.raises(FreshrankError, match="do not work: storage, database"):
        check_spec(settings.model_copy(update={"storage": tmp_path / f"{DAY}.csv"}), spec, None)


def test_check_tries_each_service_that_is_set(services, monkeypatch):
    assert report(checks_of_services(services, "any"), (said := []).append) == []
    assert f"model server   {services.serving_url} answers" in said
    monkeypatch.delenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setenv(f"AIRFLOW_CONN_{services.spark_conn_id.upper()}", json.dumps({"host": "spark" + url[4:]}))
        down = services.model_copy(update={"serving_url": url, "airflow_url": url, "mlflow_uri": url})
        failed = report(checks_of_services(down, "any"), print)
    assert failed == ["Spark master", "MLflow", "model server", "serving folder", "Airflow"]


def test_check_tells_the_servers_folder_from_another_and_refuses_spark_connect(pipeline, tmp_path, monkeypatch):
    pipeline.run(0)
    elsewhere = pipeline.settings.model_copy(update={"serving_folder": tmp_path})
    with pytest.raises(FreshrankError, match=r"has no models\.config"):
        checks_of_services(elsewhere, pipeline.name)["serving folder"]()
    (tmp_path / "models.config").write_text("model_config_list {}")
    with pytest.raises(FreshrankError, match=r"serves 1\. .* reads another folder"):
        checks_of_services(elsewhere, pipeline.name)["serving folder"]()
    monkeypatch.setenv("SPARK_REMOTE", "sc://127.0.0.1")
    with pytest.raises(FreshrankError, match="Spark Connect is not supported"):
        checks_of_services(elsewhere, pipeline.name)["Spark master"]()


def test_init_proposes_history_for_a_user_an_item_and_a_time_and_check_says_what_to_send(settings, tmp_path, capsys):
    given = load_spec(simulate(tmp_path / "news", Workload.NEWS, "news", [DAY], 3000, 0))
    spec, _ = init(settings, tmp_path, str(tmp_path / "news/logs"), "clicked")
    assert spec.features.history_keys == {
        "item_stats": ["article_id"],
        "user_stats": ["user_id"],
        "recent_items": ["user_id"],
    }
    assert spec.request == "request_id"
    assert "request_id" not in spec.features.columns
    check_spec(settings, given, DAY)
    said = " ".join(capsys.readouterr().out.split())
    looked_up = "The served model looks up the rest: topic, section, article_stats"
    assert f"for every candidate: user_id, article_id {looked_up}" in said
    assert "so they are not shown: article_stats" in said
