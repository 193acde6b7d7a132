import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from freshrank.errors import InputError
from freshrank.logs.input_files import InputFiles
from freshrank_jobs.context import Context
from freshrank_jobs.extract.leak_check import require_no_leak
from freshrank_jobs.onboarding.preview import Preview
from freshrank_jobs.stages.extract import extract
from tests.builders import DAY, make_spec

EARLIER = "PARTITION BY item ORDER BY at ROWS BETWEEN UNBOUNDED PRECEDING AND"
PLANTED = "avg(int(clicked)) OVER (PARTITION BY item)"
SOUND = {
    "before": f"avg(int(clicked)) OVER ({EARLIER} 1 PRECEDING)",
    "less_its_own": f"sum(int(clicked)) OVER ({EARLIER} CURRENT ROW) - int(clicked)",
    "previous": "lag(int(clicked)) OVER (PARTITION BY item ORDER BY at)",
    "jittered": "rand() + lag(int(clicked)) OVER (ORDER BY at)",
}


@pytest.fixture
def spec_with(tmp_path):
    rng = np.random.default_rng(0)
    columns = {"at": np.datetime64(DAY, "s") + np.arange(300) // 2, "item": rng.integers(0, 9, 300)}
    columns |= {
        "clicked": (rng.random(300) < 0.1).astype(int),
        "watched": rng.integers(0, 60, 300),
        "length": rng.integers(30, 90, 300),
    }
    pyarrow.csv.write_csv(pa.table(columns), tmp_path / f"{DAY}.csv")

    def make(numeric, label="clicked", trusted=(), **logs):
        logs = {"path": f"{tmp_path}/{{day}}.csv", "time": "at"} | logs
        features = {"categorical": ["item"], "numeric": list(numeric)}
        return make_spec(logs=logs, features=features, labels={"click": label}, gate={"trusted": list(trusted)})

    return make


def search(spec, spark):
    return require_no_leak(spec, InputFiles.find(spec, DAY), lambda: spark)


def test_the_planted_leak_is_refused_by_check_and_by_a_run(spec_with, spark, settings):
    spec = spec_with(["rate"], derive={"rate": PLANTED})
    with pytest.raises(InputError, match="'rate' gives the label 'click' away"):
        Preview.of(spec, DAY, lambda: spark)
    with pytest.raises(InputError, match="'rate' gives the label 'click' away"):
        extract(Context(settings, spec, DAY))


def test_sql_that_only_looks_back_passes(spec_with, spark):
    assert search(spec_with(SOUND, derive=SOUND), spark)


def test_nothing_is_tried_for_a_feature_that_is_trusted_or_shares_no_column_with_a_label(spec_with):
    assert not search(spec_with(["rate"], trusted=["rate"], derive={"rate": PLANTED}), None)
    assert not search(spec_with(["size"], label="int(clicked) > 0", derive={"size": "int(length)"}), None)
    assert not search(spec_with(["length"], label="watched > 0.5 * length and item > 0"), None)


@pytest.mark.faults
@pytest.mark.parametrize(
    "sections",
    [
        {"derive": {"x": f"avg(int(clicked)) OVER ({EARLIER} CURRENT ROW)"}},
        {"derive": {"one": "int(clicked)", "x": "one + length"}},
        {"derive": {"x": "watched / length"}, "label": "watched > 0.5 * length"},
        {"sql": f"SELECT at, item, int(clicked) AS y, {PLANTED} AS x FROM logs", "label": "y"},
        {"sql": "SELECT * FROM logs JOIN (SELECT item, sum(int(clicked)) AS x FROM logs GROUP BY item) USING (item)"},
        {"sql": "SELECT * FROM logs", "derive": {"x": PLANTED}},
    ],
    ids=str,
)
def test_other_leaks_are_refused(spec_with, spark, sections):
    with pytest.raises(InputError, match="'x' gives the label 'click' away"):
        search(spec_with(["x"], **sections), spark)


@pytest.mark.faults
def test_a_query_that_only_looks_back_and_a_known_part_of_a_label_pass(spec_with, spark):
    columns = ", ".join(f"{source} AS {name}" for name, source in SOUND.items())
    assert search(spec_with(SOUND, sql=f"SELECT *, {columns} FROM logs"), spark)
    assert not search(spec_with(["x"], label="watched > 0.5 * length", derive={"x": "ln(length)"}), spark)
