import gc
import os
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from freshrank.errors import FreshrankError, PermanentError
from freshrank.logs.source import Source, list_files
from freshrank.operations.retention import apply_retention
from freshrank.records.shards import streamed
from freshrank.settings import Settings
from freshrank.spec.logs import Logs
from freshrank.state.runs import Training
from freshrank.state.workspace import open_workspace
from freshrank.storage import stores
from freshrank.storage.location import Remote
from freshrank_jobs.stages.runner import run_stage
from tests.builders import make_spec, shop_rows
from tests.cluster import outside
from tests.cluster.runs import planned

pytestmark = pytest.mark.cluster


@pytest.fixture
def context(tmp_path, store):
    return planned(Settings(home=tmp_path, bulk_storage=store), make_spec(), shop_rows(8000), slices=8)


def test_logs_are_found_as_they_are_on_a_disk(tmp_path, store):
    files = ["dt=2026-03-01/a b.csv", "dt=2026-03-01/_SUCCESS", "dt=2026-03-01/.hidden", "dt=2026-03-02/x/é[1].csv"]
    files += ["dt=2026-03-03/a.csv", "dt=2026-03-03/_SUCCESS", "dt=2026-03-03/_temporary/0/b.csv", "dt=other/a.csv"]
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("" if "SUCCESS" in name else name)
    outside.put_folder(tmp_path, store)
    for pattern, count in {"dt=2026-03-01": 1, "dt=2026*/*.csv": 2, "*/x/é[1].csv": 0, files[3]: 1, "no/*": 0}.items():
        theirs, ours = list_files(f"{store}/{pattern}"), list_files(f"{tmp_path}/{pattern}")
        assert [str(file).removeprefix(store) for file in theirs.files] == [
            str(f).removeprefix(str(tmp_path)) for f in ours.files
        ]
        assert (len(theirs.files), theirs.size) == (count, ours.size)
    logs, now = Logs(path=f"{store}/dt={{day}}"), datetime.now(UTC)
    assert Source(logs).periods() == ["2026-03-01", "2026-03-02", "2026-03-03"]
    assert [Source(logs).has_arrived(day, now) for day in Source(logs).periods()] == [True, False, False]
    assert Source(logs).has_arrived("2026-03-02", now + timedelta(minutes=6))


def test_a_server_that_is_down_is_not_taken_for_an_empty_one(servers, monkeypatch):
    monkeypatch.setattr("freshrank.storage.location.PATIENCE_SECONDS", 0)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    for url in ("hdfs://127.0.0.1:1/logs", "s3://away/logs"):
        with pytest.raises(FreshrankError, match=f"Could not look for {url}") as raised:
            list_files(url)
        assert raised.value.retryable


def test_a_run_leaves_its_heavy_files_in_the_store_and_housekeeping_removes_only_its_own(context, store):
    run = context.run()
    for stage in ("train", "evaluate"):
        run_stage(stage, context)
    assert run.require(Training).rows == run.plan.train_rows
    assert not [path for path in run.workspace.root.rglob("*") if path.is_file()]
    needed = outside.names(store)
    assert {"table.npy", "saved_model.pb", "0-0.tfrecord.gz"} <= {name.rpartition("/")[2] for name in needed}

    outside.put(f"{run.export.claim()}/half-written", b"1")
    outside.put(foreign := f"{store}/shop/runs/not-ours", b"1")
    day, now = timedelta(days=1), datetime.now(UTC)
    assert not apply_retention(context.settings, context.spec, now)
    apply_retention(context.settings, context.spec, now + 3 * day)
    assert outside.names(store) == sorted([*needed, foreign])
    apply_retention(context.settings, context.spec, now + 9 * day)
    assert outside.names(store) == sorted([*(name for name in needed if "/records/" in name), foreign])


def test_the_cache_holds_two_stretches_and_no_more(context, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    slices, held = context.run().plan.train, []
    most = 5 * slices[0].shards[0].records.size
    for folder, stretch in streamed(context.workspace.records, slices, most):
        assert all(Path(part.path(folder, part.shards[0].records)).is_file() for part in stretch)
        files = [Path(root, name) for root, _, names in os.walk(tmp_path) for name in names if name.endswith(".gz")]
        sizes = [file.stat().st_size for file in files]
        held.append((len(stretch), sum(sizes) <= most))
    assert held == [(2, True), (2, True), (2, True), (1, True)]
    assert not list(tmp_path.rglob("*.gz"))


def test_a_damaged_shard_is_named(context):
    part, records = context.run().plan.train[0], context.workspace.records
    url = str(part.path(records, part.shards[0].records))
    content = outside.get(url)
    outside.put(url, content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(PermanentError, match=r"0-0\.tfrecord\.gz does not match its checksum"):
        run_stage("train", context)
    outside.put(url, content[:-9])
    with pytest.raises(PermanentError, match=r"0-0\.tfrecord\.gz has [\d,]+ bytes"):
        part.verify(records)


def test_a_second_upload_of_a_name_leaves_one_file(tmp_path, store):
    (tmp_path / "file").write_bytes(b"same")
    for _ in range(2):
        (Remote.parse(store) / "file").upload(tmp_path / "file")
    assert [outside.get(name) for name in outside.names(store)] == [b"same"]


def test_an_interrupted_upload_leaves_nothing_under_its_name(store):
    target = Remote.parse(store) / "file"

    def write_half():
        with stores.store(target.scheme, target.authority).create(target.path) as file:
            file.write(b"half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    gc.collect()
    assert str(target) not in outside.names(store)


def test_blobs_are_found_after_the_bulk_storage_is_moved_or_only_the_setting_is(context, store):
    part = context.run().plan.train[0]
    elsewhere = context.settings.model_copy(update={"bulk_storage": f"{store}-moved"})

    def found():
        records = open_workspace(elsewhere, "shop").records
        part.verify(records)
        return str(part.path(records, part.shards[0].records))

    assert found().startswith(f"{store}/")
    for url in outside.names(store):
        outside.put(url.replace(store, f"{store}-moved"), outside.get(url))
    assert found().startswith(f"{store}-moved/")


def test_records_that_are_deleted_as_the_error_advises_can_be_published_again(context):
    (records,) = context.workspace.blobs.find("records/*/*")
    records.location.remove_folder()
    assert not records.exists()
    again = planned(context.settings, context.spec, shop_rows(8000), slices=8)
    again.run().plan.train[0].verify(again.workspace.records)
    assert records.exists()
