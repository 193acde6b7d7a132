"""Delta and Iceberg tables give the rows that their own readers give."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable
from mlflow import MlflowClient
from pyiceberg import manifest

from freshrank.errors import InputError
from freshrank.logs.arrival import QUIET_TIME
from freshrank.logs.source import Source
from freshrank.periods import shifted
from freshrank.spec.logs import Logs
from freshrank_jobs.context import Context
from freshrank_jobs.onboarding.times import path_pattern
from freshrank_jobs.stages.extract import extract
from freshrank_jobs.stages.runner import run_stage
from tests.builders import DAY, STAGES, dataset_named, make_spec
from tests.jobs.extracting import SIMPLE, previewed, rows_of, run, write
from tests.stock_reader import key_of
from tests.tables import Delta, Iceberg, rows

BEFORE, AFTER = shifted(DAY, -1), shifted(DAY, 1)


@pytest.fixture(params=[(kind, by_day) for kind in (Delta, Iceberg) for by_day in (False, True)], ids=str)
def table(request, tmp_path):
    kind, partitioned = request.param
    made = kind(tmp_path, partitioned)
    made.logs = {"path": made.path + "/dt={day}" * partitioned, "time": "at"}
    for day, numbers in ((BEFORE, range(30)), (DAY, range(30, 60)), (DAY, range(60, 90))):
        made.append(rows(day, numbers))
    return made


@pytest.mark.usefixtures("spark")
def test_after_each_change_the_records_hold_the_rows_of_the_tables_own_reader(settings, table):
    changes = {
        "append": lambda: table.append(rows(DAY, range(90, 100))),
        "delete": lambda: table.delete("user = 'u3'"),
        "overwrite": lambda: table.overwrite(rows(BEFORE, range(200, 210)), f"dt = '{BEFORE}'"),
        "another append": lambda: table.append(rows(BEFORE, [300])),
        "compaction": table.compact,
    }
    counts = []
    for change in changes.values():
        change()
        manifests = run(settings, logs=table.logs, **SIMPLE)
        ours = [(m.day, *row["numbers"], *row["singles"]) for m in manifests for row in rows_of(settings, *m.slices)]
        assert sorted(ours) == sorted((r["dt"], r["n"], key_of("user", r["user"])) for r in table.read().to_pylist())
        counts.append(len(ours))
    assert counts == [100, 86, 70, 71, 71]


@pytest.mark.usefixtures("spark")
def test_compaction_or_another_days_commit_changes_no_revision_and_old_days_are_not_read_again(settings, table):
    def extracted():
        context = Context(settings, make_spec(logs=table.logs, **SIMPLE), DAY)
        return dataset_named(context.workspace, extract(context))

    first = extracted()
    table.append(rows(AFTER, range(9)))
    second = extracted()
    table.compact()
    assert first.revisions == second.revisions == extracted().revisions
    assert second.bytes_read < first.bytes_read
    assert extracted().table_versions == {"logs": table.version()} != first.table_versions


@pytest.mark.usefixtures("spark")
def test_mlflow_has_the_tables_version_and_compaction_makes_no_new_run(services, tmp_path):
    table = Delta(tmp_path)
    for numbers in (range(1500), range(1500, 3000)):
        table.append(rows(DAY, numbers))

    def ran():
        context = Context(services, make_spec(name="lake", logs={"path": table.path, "time": "at"}, **SIMPLE), DAY)
        for stage in STAGES:
            context = replace(context, source=run_stage(stage, context))
        return context.source

    first = ran()
    table.compact()
    assert ran() == first
    client = MlflowClient(services.mlflow_store)
    (logged,) = client.search_runs([client.get_experiment_by_name("lake").experiment_id])
    assert logged.data.params["logs.version"] == "1"


def test_a_day_is_complete_once_the_table_has_been_written_after_it_and_has_been_quiet(table):
    logs, now = Logs(**table.logs), datetime.now(UTC)
    assert path_pattern(table.path) == logs.path
    assert Source(logs).has_arrived(DAY, now + timedelta(minutes=6))
    assert not Source(logs).has_arrived(str(now.date()), now + timedelta(days=2))
    if logs.in_day_files:
        assert not Source(logs).has_arrived(DAY, now)
        table.append(rows(AFTER, [1]))
        assert [Source(logs).has_arrived(day, now + QUIET_TIME) for day in (DAY, AFTER)] == [True, False]
        table.delete(f"dt = '{BEFORE}'")
        assert Source(logs).periods() == [DAY, AFTER]


def test_a_commit_after_midnight_does_not_complete_a_day_that_lacks_its_last_hours(table):
    logs, soon = Logs(**table.logs), datetime.now(UTC) + timedelta(minutes=6)
    for day in (BEFORE, DAY):
        assert Source(logs).has_arrived(DAY, soon) is (day == BEFORE)
        table.append(rows(day, range(40_000, 40_030)))
    assert Source(logs).has_arrived(DAY, soon)


def test_renamed_and_dropped_columns_of_iceberg_are_followed(tmp_path):
    table = Iceberg(tmp_path)
    table.append(rows(DAY, [1]))
    table.table.update_schema().rename_column("user", "who").delete_column("n").commit()
    table.table.update_schema().union_by_name(pa.schema({"n": pa.int64()})).commit()
    table.append(rows(DAY, [2]).rename_columns({"user": "who"}))
    found, _ = previewed(logs={"path": table.path}, features={"categorical": ["who"], "numeric": ["n"]})
    assert sorted((row["who"], row["n"]) for row in found) == [("u1", None), ("u2", 2)]


def test_a_file_that_was_added_to_iceberg_without_ids_follows_a_renaming(tmp_path):
    pq.write_table(rows(DAY, [1]), tmp_path / "old.parquet")
    (table := Iceberg(tmp_path)).table.add_files([f"file://{tmp_path}/old.parquet"])
    table.table.update_schema().rename_column("user", "who").commit()
    assert previewed(logs={"path": table.path}, features={"categorical": ["who"]})[0] == [{"who": "u1", "click": 1}]


def test_no_row_is_lost_when_icebergs_partitioning_changes(tmp_path):
    (table := Iceberg(tmp_path, partitioned=True)).append(rows(DAY, [1]))
    table.table.update_spec().rename_field("dt", "day").commit()
    table.append(rows(DAY, [2]))
    assert len(previewed(logs={"path": table.path + "/day={day}"}, **SIMPLE)[0]) == 2
    table.table.update_spec().remove_field("day").commit()
    table.append(rows(DAY, [3]))
    with pytest.raises(InputError, match="not partitioned by day, or not all of it is"):
        previewed(logs={"path": table.path + "/day={day}"}, **SIMPLE)
    assert len(previewed(logs={"path": table.path, "time": "at"}, **SIMPLE)[0]) == 3


def test_rows_that_iceberg_deletes_by_position_are_left_out(tmp_path, monkeypatch):
    table = Iceberg(tmp_path)
    table.append(rows(DAY, range(5)))
    (task,) = table.table.scan().plan_files()
    deletes = pa.table({"file_path": [task.file.file_path] * 2, "pos": [1, 4]})
    table.add_deletes(manifest.DataFileContent.POSITION_DELETES, deletes, monkeypatch)
    found, _ = previewed(logs={"path": table.path}, **SIMPLE)
    assert [row["n"] for row in found] == table.read()["n"].to_pylist() == [0, 2, 3]


def test_icebergs_equality_deletes_are_refused_by_name(tmp_path, monkeypatch):
    table = Iceberg(tmp_path)
    table.append(rows(DAY, range(5)))
    table.add_deletes(manifest.DataFileContent.EQUALITY_DELETES, pa.table({"n": [1]}), monkeypatch)
    with pytest.raises(InputError, match="uses Iceberg's equality deletes"):
        previewed(logs={"path": table.path}, **SIMPLE)


@pytest.mark.parametrize("feature", ["catalogManaged", "someFutureFeature"])
def test_a_delta_feature_that_is_not_read_is_refused_by_name(tmp_path, feature):
    (table := Delta(tmp_path)).append(rows(DAY, range(5)))
    features = {"readerFeatures": [feature], "writerFeatures": [feature]}
    protocol = {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}
    (tmp_path / f"a table/_delta_log/{1:020}.json").write_text(json.dumps(protocol))
    with pytest.raises(InputError, match=f"(?i){feature[:7]}.?{feature[7:]}"):
        previewed(logs={"path": table.path}, **SIMPLE)


@pytest.mark.parametrize("scheme", [None, "file:", "file://"])
@pytest.mark.parametrize("way", ["real/a table", "link/a table", "table link", "real/../real/a table"])
def test_rows_that_delta_deletes_by_a_vector_are_left_out_however_the_path_is_spelt(tmp_path, way, scheme):
    (table := Delta(tmp_path / "real")).append(rows(DAY, range(5)))
    table.delete_by_vector([1, 4], lambda name: f"{scheme}{quote(table.path)}/{name}" if scheme else name)
    (tmp_path / "link").symlink_to(tmp_path / "real")
    (tmp_path / "table link").symlink_to(table.path)
    found, _ = previewed(logs={"path": str(tmp_path / way)}, **SIMPLE)
    assert [row["n"] for row in found] == [0, 2, 3]


@pytest.mark.parametrize("commits", [1, 3, 4])
def test_an_iceberg_table_that_was_dropped_and_made_again_is_read_as_the_new_one(tmp_path, commits):
    for numbers in (range(3), range(10, 10 + commits)):
        table = Iceberg(tmp_path)
        for number in numbers:
            table.append(rows(DAY, [number]))
    found, _ = previewed(logs={"path": table.path}, **SIMPLE)
    assert sorted(row["n"] for row in found) == list(range(10, 10 + commits))


def test_a_failed_commit_that_rivals_icebergs_newest_is_named(tmp_path):
    (table := Iceberg(tmp_path)).append(rows(DAY, [1]))
    (newest,) = tmp_path.rglob("00001-*.metadata.json")
    newest.with_name("00001-orphan.metadata.json").write_bytes(newest.read_bytes())
    with pytest.raises(InputError, match=r"Only its catalog knows .*00001-orphan"):
        previewed(logs={"path": table.path}, **SIMPLE)


@pytest.mark.parametrize(
    ("partition", "below"),
    [
        (f"dt={DAY}", ""),
        (f"dt={DAY}", "/dt={day}"),
        (f"dt={DAY}", "/*/*.parquet"),
        (f"eu/{DAY}", "/eu/{day}"),
        (f"eu/{DAY}", "/eu/{day}/*.parquet"),
    ],
)
def test_a_hudi_table_is_refused_by_name_from_any_path_into_it(tmp_path, partition, below):
    (tmp_path / ".hoodie").mkdir()
    for commit in ("20260310235000000", "20260310235900000"):
        write(tmp_path / partition / f"5f1c-0_0-1-1_{commit}.parquet", rows(DAY, [1]).to_pylist())
    with pytest.raises(InputError, match="Apache Hudi table"):
        previewed(logs={"path": f"{tmp_path}{below}"}, **SIMPLE)


def test_a_tables_files_are_never_read_as_loose_ones(tmp_path):
    (table := Delta(tmp_path, partitioned=True)).append(rows(DAY, range(7)))
    table.delete("n > 1")
    for below in ("", "/dt={day}", "/dt={day}/*.parquet", "/*/*.parquet"):
        assert len(previewed(logs={"path": table.path + below, "format": "parquet"}, **SIMPLE)[0]) == 2
    with pytest.raises(InputError, match="Give the folder of one table"):
        previewed(logs={"path": str(tmp_path)}, **SIMPLE)
    with pytest.raises(InputError, match="is not partitioned by day"):
        previewed(logs={"path": table.path + "/day={day}"}, **SIMPLE)
    pq.write_table(rows(DAY, [1]), tmp_path / "loose.parquet")
    with pytest.raises(InputError, match="is not a delta table"):
        previewed(logs={"path": str(tmp_path / "loose.parquet"), "format": "delta"}, **SIMPLE)


@pytest.mark.usefixtures("spark")
def test_a_table_may_be_joined_and_queried(settings, tmp_path):
    (logs := Iceberg(tmp_path)).append(rows(DAY, range(14)))
    (users := Delta(tmp_path)).append(pa.table({"user": ["u1", "u2"], "plan": ["free", "free"]}))
    DeltaTable(users.path).update({"plan": "'paid'"}, predicate="user = 'u2'")
    query = {"sql": "SELECT * FROM logs WHERE at >= :start AND at < :end AND n IN (1, 2, 3)", "time": "at"}
    joined = {"path": logs.path, "joins": [{"path": users.path, "key": "user"}], **query}
    found, _ = previewed(logs=joined, features={"categorical": ["plan"], "numeric": ["n"]})
    assert sorted((row["n"], row["plan"]) for row in found) == [(1, "free"), (2, "paid"), (3, None)]
