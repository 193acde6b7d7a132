"""Records that the release made are used again if they are right, and made anew if it misread the logs."""

import json
from datetime import timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from freshrank.periods import shifted
from freshrank.settings import Settings
from freshrank_jobs.context import Context
from freshrank_jobs.stages.extract import extract
from tests.builders import DAY, dataset_named, make_spec
from tests.jobs.extracting import NOON, write

pytestmark = pytest.mark.state
EXTRACT = """
import sys
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank_jobs.local.spark_session import quiet_spark
from freshrank_jobs.stages.extract import Context, extract
quiet_spark(settings := Settings(home=sys.argv[1]), 0)
extract(Context(settings, Spec.model_validate_json(sys.argv[2]), sys.argv[3]))
"""
RIGHT = [lambda folder, name=name: write(folder / name, rows_in(folder)) for name in ("a.parquet", "a.csv", "a.jsonl")]


def rows_in(folder):
    """Each day has users of its own, or its rows would be copies."""
    first = 12345601 + 100 * int(folder.name[-2:])
    return [
        {
            "user": first + n,
            "price": n / 3,
            "tags": ["a", f"t{n % 3}"],
            "at": NOON + timedelta(minutes=n),
            "clicked": n % 2,
        }
        for n in range(40)
    ]


def objects_back_to_back(folder):
    texts = [json.dumps(row, default=str) for row in rows_in(folder)]
    (folder / "a.jsonl").write_text("".join(text + "\n" * (at % 2) for at, text in enumerate(texts)))


def lists_in_brackets(folder):
    write(folder / "a.csv", [row | {"tags": str(row["tags"])} for row in rows_in(folder)])


def ids_with_exponents(folder):
    write(folder / "a.csv", [row | {"user": f"{row['user'] / 1e7}E7"} for row in rows_in(folder)])


def local_nanoseconds(folder):
    table = pa.Table.from_pylist(rows_in(folder))
    pq.write_table(table.set_column(3, "at", table["at"].cast(pa.timestamp("ns"))), folder / "a.parquet")


@pytest.mark.usefixtures("spark")
def test_only_the_days_that_were_misread_get_new_records_and_each_is_looked_at_once(released_python, tmp_path):
    wrong = [objects_back_to_back, lists_in_brackets, ids_with_exponents, local_nanoseconds]
    writers = {shifted(DAY, -at): writer for at, writer in enumerate([*wrong, *RIGHT], 1)}
    for day, writer in writers.items():
        (tmp_path / day).mkdir()
        writer(tmp_path / day)
    logs = {"path": f"{tmp_path}/{{day}}", "time": "at", "timezone": "Asia/Tokyo"}
    features = {"categorical": ["user"], "numeric": ["price"], "multi": {"tags": {}}}
    spec, settings = make_spec(logs=logs, features=features, group="user"), Settings(home=tmp_path / "home")
    released_spec = spec.model_dump_json(exclude_defaults=True, exclude={"train"})
    released_python("-c", EXTRACT, settings.home, released_spec, shifted(DAY, -1))
    workspace = Context(settings, spec, DAY).workspace
    released = dict(blob.name.split("/")[1:] for blob in workspace.blobs.find("records/*/" + "?" * 16))

    def extracted(day):
        write(tmp_path / day / "a.parquet", rows_in(tmp_path / day))
        return dataset_named(workspace, extract(Context(settings, spec, day)))

    first, second = extracted(DAY), extracted(shifted(DAY, 1))
    assert [writer for day, writer in writers.items() if first.revisions[day] != released[day]] == wrong
    assert second.revisions.items() > first.revisions.items()
    assert second.bytes_read == (tmp_path / second.day / "a.parquet").stat().st_size


def test_a_correction_that_leaves_the_totals_alone_replaces_the_released_records(released_python, tmp_path):
    (folder := tmp_path / DAY).mkdir()
    write(folder / "a.parquet", [row | {"clicked": 1 - row["clicked"]} for row in rows_in(folder)])
    features = {"categorical": ["user"], "numeric": ["price"]}
    spec = make_spec(logs={"path": f"{tmp_path}/{{day}}", "time": "at"}, features=features)
    context = Context(Settings(home=tmp_path / "home"), spec, DAY)
    released_python(
        "-c", EXTRACT, context.settings.home, spec.model_dump_json(exclude_defaults=True, exclude={"train"}), DAY
    )
    (released,) = context.workspace.blobs.find("records/*/" + "?" * 16)
    write(folder / "a.parquet", rows_in(folder))
    assert not released.name.endswith(dataset_named(context.workspace, extract(context)).revisions[DAY])
