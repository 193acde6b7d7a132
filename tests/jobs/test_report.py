from html.parser import HTMLParser

import mlflow
import pyarrow as pa
import pytest

from freshrank.errors import RefusedError
from freshrank.evaluation.gate import Verdict
from freshrank.evaluation.results import Evaluation
from freshrank.state.runs import Run
from freshrank_jobs import report as page
from tests.builders import shop_rows

COLUMN, VALUE = "<script>alert(1)</script>", '"><img src=x>{{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.text, self.curves = [], "", []
        self.feed(mlflow.artifacts.load_text(f"{run.info.artifact_uri}/report.html"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if ("class", "line reactive nofill") in attributes:
            self.curves.append(dict(attributes)["d"])

    def handle_data(self, data):
        self.text += data


def test_the_report_shows_warnings_notes_and_duplicates():
    verdict = Verdict(checks=[], warnings=["It hardly ranks."])
    html = page.Page("", "", "", True, None, {}, verdict=verdict, notes=[COLUMN], duplicates=5877).html()
    assert "It hardly ranks." in html
    assert "Warning: &lt;script&gt;" in html
    assert "5,877 rows were duplicates" in html


def test_every_run_has_a_report_in_which_names_and_values_stay_text(pipeline):
    def rows(count, seed):
        plain = shop_rows(count, seed).rename_columns({"price": "x_script_alert_1___script_"})
        segment = pa.array([VALUE, "web", None, "web"] * (count // 4))
        return plain.append_column("_segment_0", segment).append_column("_group", plain["user"])

    features = {"categorical": ["user", "item"], "numeric": [COLUMN]}
    sections = {"features": features, "segments": [COLUMN], "group": "user"}
    for offset in (0, 1):
        pipeline.prepare(offset, rows(4000, offset), stages=[], **sections)
    pipeline.run(2, rows=rows(4000, 2), **sections)
    summary = pipeline.run(3, rows=rows(4000, 3), **sections)
    for _ in range(2):
        with pytest.raises(RefusedError):
            pipeline.prepare(4, rows(400, 4), **sections)

    runs = mlflow.search_runs(experiment_names=[pipeline.name], output_format="list")
    stopped, promoted, _ = map(Page, sorted(runs, key=lambda run: run.info.run_name, reverse=True))
    assert not {"script", "img"} & {*promoted.tags, *stopped.tags}
    assert (promoted.tags.count("svg"), stopped.tags.count("svg")) == (3, 0)
    assert len([curve for curve in promoted.curves if len(curve.split()) > 10]) == 4  # ROC and calibration, of both
    assert promoted.text.count("● version 1 (baseline)") == 2
    for expected in ("Version 2 was promoted.", f"{COLUMN}: {VALUE}", f"a typical value of {COLUMN}", "deploy"):
        assert expected in promoted.text
    assert f"{summary.auc:.4f}" in promoted.text
    assert "the volume is 400 rows" in stopped.text
    segments = Run(pipeline.workspace, summary.run).require(Evaluation).segments
    assert {s.value: s.results["click"]["candidate"].rows for s in segments} == {"web": 500, "": 250, VALUE: 250}
