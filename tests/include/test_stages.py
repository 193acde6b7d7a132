import os

import pytest

from freshrank.stages import JOBS, Artifact, Stage, StageGraph
from freshrank_jobs.stages import runner
from freshrank_jobs.stages.runner import stage_function
from tests.builders import DAY, make_spec

A, B, C, D = (Artifact(name, "run") for name in "abcd")


def stage(name, inputs, output):
    return Stage(name, "", "", inputs, output)


DIAMOND = StageGraph(
    "job", stage("top", (), A), stage("left", (A,), B), stage("right", (A,), C), stage("bottom", (A, B, C), D)
)


def names(stages):
    return [stage.name for stage in stages]


def test_a_stage_directly_follows_only_the_last_of_those_whose_outputs_it_takes():
    assert names(DIAMOND.upstream("bottom")) == ["left", "right"]
    assert names(DIAMOND.downstream("top")) == ["left", "right"]
    assert names(DIAMOND.beside("left")) == ["right"]


def test_stages_that_run_side_by_side_cost_only_the_dearer():
    seconds = {"top": 1, "left": 10, "right": 30, "bottom": 100}
    assert DIAMOND.longest_path("top", lambda stage: seconds[stage.name]) == 131


@pytest.mark.parametrize(
    ("second", "message"),
    [(stage("two", (C,), B), "two takes c, which no earlier stage"), (stage("two", (), A), "Both one and two")],
)
def test_an_input_needs_exactly_one_producer(second, message):
    with pytest.raises(ValueError, match=message):
        StageGraph("job", stage("one", (), A), second)


@pytest.mark.parametrize("job", JOBS)
def test_every_declared_stage_has_its_function(job):
    working = [stage for stage in JOBS[job] if stage.function]
    assert [stage_function(stage).__name__ for stage in working] == names(working)


@pytest.mark.parametrize(("stage", "visible"), [("train", "0,1"), ("evaluate", ""), ("deploy", "")])
def test_only_the_stage_that_holds_the_pool_sees_the_gpus(tmp_path, monkeypatch, capsys, stage, visible):
    (spec := tmp_path / "shop.yaml").write_text(make_spec().model_dump_json(exclude_defaults=True))
    monkeypatch.setenv("FRESHRANK_HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr("sys.argv", ["runner", stage, str(spec), "--day", DAY])
    monkeypatch.setattr(runner, "start_lean", lambda: None)
    monkeypatch.setattr(runner, "run_stage", lambda *_: os.environ["CUDA_VISIBLE_DEVICES"])
    runner.main()
    assert capsys.readouterr().out == f"{visible}\n"
