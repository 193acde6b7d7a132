import json
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from freshrank.errors import InputError
from freshrank.settings import shipped
from freshrank.spec.loading import json_schema, load_spec

SPEC = """\
name: feed
logs:
  path: logs/dt={day}
  joins: [{path: posts.csv, key: post}]
labels: {click: clicked}
features:
  categorical: [user, post]
"""


def load(folder, text):
    (folder / "spec.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_spec(folder / "spec.yaml")


def test_paths_start_at_the_specs_folder(tmp_path):
    logs = load(tmp_path, SPEC).logs
    assert (logs.path, logs.joins[0].path) == (f"{tmp_path}/logs/dt={{day}}", f"{tmp_path}/posts.csv")


def test_paths_take_variables_and_their_defaults(tmp_path, monkeypatch):
    text = SPEC.replace("logs/dt", "${LOG_ROOT:-here}/dt")
    assert load(tmp_path, text).logs.path.startswith(f"{tmp_path}/here/")
    monkeypatch.setenv("LOG_ROOT", "/mnt/logs")
    assert load(tmp_path, text).logs.path == "/mnt/logs/dt={day}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            SPEC.replace("categorical", "categorial"),
            ":7: unknown key 'features.categorial'. Did you mean 'categorical'?",
        ),
        (SPEC.replace("labels", "label"), ":5: unknown key 'label'. Did you mean 'labels'?"),
        (SPEC.replace("key:", "kye:"), ":4: unknown key 'logs.joins.0.kye'. Did you mean 'key'?"),
        (SPEC.replace("name: feed\n", ""), "the key 'name' is missing"),
        (SPEC.replace("feed", "../up"), ":1: name: has the wrong form"),
        (SPEC + "train: {history: 30}\n", ":8: train.history: should be a valid string (got 30). Days to read"),
        (SPEC + "holdout: {min_rows: '5'}\n", ":8: holdout.min_rows: should be a valid integer"),
        (SPEC + "counters: {}\n", ":8: unknown key 'counters'. Indent it under `features:`."),
        (SPEC + "gate.metric: ndcg\n", "Put metric on a line of its own under `gate:`."),
        (SPEC + "  counters: {a: {by: user, window: 1d}}\n", "Did you mean 'windows'?"),
        (SPEC + "  counters: {a: {by: user, windows: [1w]}}\n", "(got '1w'). How far back each count reaches: 30m"),
        (SPEC + "gate: {min_auc: .nan}\n", ":8: gate.min_auc"),
        (SPEC + "schedule: {cron: daily}\n", "'daily' is not a cron expression"),
        (SPEC.replace("  categorical", "\xa0 categorical"), ":7: there is a non-breaking space"),
        (SPEC.replace("name: ", "name:\xa0"), ":1: there is a non-breaking space"),
        (SPEC.replace("key: post", "key: 7"), ":4: logs.joins.0.key: should be a valid string (got 7). The columns"),
        (SPEC + "name: again\n", ":8: not valid YAML"),
        (SPEC + "  numeric: [user]\n", "'user' is listed 2 times"),
        (SPEC + "  numeric: [clicked]\n", "would give it away"),
        (SPEC + "  crosses: [[user, topic]]\n", "add it to `categorical`"),
        (SPEC.replace("  joins", "  sql: SELECT 1\n  joins"), "name their time column in `time`"),
        (SPEC.replace("  joins", "  tables: {a: {path: b}}\n  joins"), "`tables` are for the query"),
        (SPEC.replace("  joins", "  encoding: klingon\n  joins"), ":4: logs.encoding: 'klingon' is not an encoding"),
        (SPEC.replace("  joins", "  label_delay: 9999h\n  joins"), "at most 30 days"),
        pytest.param(SPEC + "#" * 300_000, "too large for a spec", id="large"),
        pytest.param(
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "Use fewer aliases",
            id="aliases",
        ),
        (SPEC.replace("  joins", "  timezone: Mars/Olympus\n  joins"), ":4: logs.timezone: 'Mars/Olympus' is not"),
        (SPEC.replace("logs/dt", "${NOT_SET_ANYWHERE}/dt"), "needs the variable NOT_SET_ANYWHERE"),
        (SPEC.replace("logs/dt", "ftp://user:secret@host/dt"), "a URL that freshrank cannot read"),
        (SPEC + "model: {kind: dcn, rank: 4}\n", "`rank` has no effect on the kind dcn"),
        (SPEC + "model: {kind: custom}\n", "needs `network`"),
        (SPEC + "  training_only: {position: 1}\n", "add the training-only 'position' to"),
        (SPEC + "  training_only: {post: 1.5}\n", "must be a whole number or text"),
        (SPEC + "  training_only: {post: [1]}\n", "features.training_only.post"),
        (SPEC.replace("{day}", "{hour}"), "needs {day} too"),
        (SPEC.replace("clicked", "post >= 1"), "'post' makes the label 'click'"),
        ("", "is not a spec"),
        (b"name: caf\xe9", "is not valid YAML"),
    ],
)
def test_one_mistake_gives_one_message_that_locates_it(tmp_path, text, message):
    with pytest.raises(InputError) as caught:
        load(tmp_path, text)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)
    assert "secret" not in str(caught.value)


@given(st.integers(0, len(SPEC)), st.integers(0, 12), st.text(" \n:-[]{},&*!?#'\"1a~", max_size=5))
def test_any_edit_gives_a_spec_or_a_message(tmp_path_factory, at, removed, inserted):
    try:
        result = load(tmp_path_factory.getbasetemp(), SPEC[:at] + inserted + SPEC[at + removed :]).name
    except InputError as error:
        result = str(error)
    assert result


def test_the_published_schema_is_current_and_agrees_with_the_loader():
    published = (Path(__file__).parents[2] / "docs/spec.schema.json").read_text()
    assert published == json_schema(), "run `make schema`"
    specs = list(shipped("include/pipelines").glob("*.yaml"))
    assert len(specs) == 5
    for path in specs:
        assert load_spec(path).name == path.stem
        jsonschema.validate(YAML().load(path), json.loads(published))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(YAML().load(SPEC + "colour: red"), json.loads(published))
