"""The stages of each job, declared once. The DAGs, the progress display, the forecast and `replay` follow from them.

To add a stage, declare it here and write the function that it names. `freshrank_airflow.executor` places it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

Need = Literal["logs", "spark", "gpu", "workers", "registry", "servers"]
Measure = Literal["log_bytes", "train_rows", "holdout_rows"]
Result = Literal["success", "refusal", "failure"]
# One process scores a smaller holdout in less time than the workers take to start.
ROWS_FOR_WORKERS = 2_000_000


@dataclass(frozen=True)
class Artifact:
    """A type of thing that one stage publishes and others take. Stages pass it on by its name."""

    name: str
    # What that name refers to. A stage finds a `path` by itself, so its name is not passed on.
    kind: Literal["path", "dataset", "run", "folder"]


@dataclass(frozen=True)
class Stage:
    """One task of a DAG.

    Attributes:
        function: `MODULE:NAME` in `freshrank_jobs`. It takes a `Context`, and returns the name of what it published.
        activity: What the progress display says while it runs.
        needs: What it uses besides the pipeline's state. A stage that needs `logs` waits for them, and does no work.
            One that needs `workers` runs where training does, if training has several.
        pod: The chart's pod template for it, if that is not named after the stage.
        grows_with: The size that its time is proportional to, for the forecast.
        is_short: Whether it has a fixed timeout, instead of the whole window.
        reports_on: The results after which the run's report in MLflow is written.
        triage: For Airflow's notes, each usual cause of a failure and what to do about it.
    """

    name: str
    function: str
    activity: str
    inputs: tuple[Artifact, ...]
    output: Artifact
    needs: tuple[Need, ...] = ()
    pod: str | None = None
    grows_with: Measure | None = None
    is_short: bool = False
    reports_on: tuple[Result, ...] = ()
    triage: tuple[tuple[str, str], ...] = ()

    @property
    def has_run(self) -> bool:
        """Whether it works on a run that has been planned."""
        return any(artifact.kind == "run" for artifact in self.inputs[:1])


class StageGraph:
    """Stages in an order in which they can run. A stage follows those that publish its inputs."""

    def __init__(self, job: str, *stages: Stage) -> None:
        self.job = job
        self._stages = {stage.name: stage for stage in stages}
        self._producers: dict[Artifact, Stage] = {}
        self._ancestors: dict[str, set[Stage]] = {}
        for stage in stages:
            if lacking := [artifact.name for artifact in stage.inputs if artifact not in self._producers]:
                raise ValueError(f"The stage {stage.name} takes {lacking[0]}, which no earlier stage publishes.")
            if stage.output in self._producers:
                raise ValueError(
                    f"Both {self.producer(stage.output).name} and {stage.name} publish {stage.output.name}."
                )
            parents = set(map(self.producer, stage.inputs))
            self._ancestors[stage.name] = parents.union(*(self._ancestors[parent.name] for parent in parents))
            self._producers[stage.output] = stage

    def __iter__(self) -> Iterator[Stage]:
        return iter(self._stages.values())

    def __getitem__(self, name: str) -> Stage:
        return self._stages[name]

    def producer(self, artifact: Artifact) -> Stage:
        return self._producers[artifact]

    def upstream(self, name: str) -> list[Stage]:
        """Return the stages that this one directly follows, without those that it follows through another."""
        ancestors = self._ancestors[name]
        indirect = set[Stage]().union(*(self._ancestors[stage.name] for stage in ancestors))
        return [stage for stage in self if stage in ancestors - indirect]

    def downstream(self, name: str) -> list[Stage]:
        """Return the stages that directly follow this one."""
        return [stage for stage in self if self[name] in self.upstream(stage.name)]

    def descendants(self, name: str) -> list[Stage]:
        return [stage for stage in self if self[name] in self._ancestors[stage.name]]

    def beside(self, name: str) -> list[Stage]:
        """Return the stages that may run at the same time as this one."""
        related = {self[name], *self._ancestors[name], *self.descendants(name)}
        return [stage for stage in self if stage not in related]

    def longest_path(self, name: str, cost: Callable[[Stage], float]) -> float:
        """Return the cost of the costliest way from the start of this stage to the end of the run."""
        return cost(self[name]) + max(
            (self.longest_path(stage.name, cost) for stage in self.downstream(name)), default=0
        )


LOGS = Artifact("logs", "path")
DATASET = Artifact("dataset", "dataset")
CHECKED_DATASET = Artifact("checked_dataset", "dataset")
MONITORED_DATASET = Artifact("monitored_dataset", "dataset")
PLAN = Artifact("plan", "run")
MODEL = Artifact("model", "run")
EVALUATION = Artifact("evaluation", "run")
VERDICT = Artifact("verdict", "run")
VERSION = Artifact("version", "run")
RELEASE = Artifact("release", "run")

RETRAINING = StageGraph(
    "retrain",
    Stage(
        "wait",
        "stages.wait:wait",
        "finding the logs",
        inputs=(),
        output=LOGS,
        needs=("logs",),
        triage=(("the logs are late", "once they land, clear the task"),),
    ),
    Stage(
        "extract",
        "stages.extract:extract",
        "extracting records",
        inputs=(LOGS,),
        output=DATASET,
        needs=("spark",),
        grows_with="log_bytes",
        triage=(
            ("a column or format changed", "correct the logs or the spec, then clear the task"),
            ("an earlier day's file is broken", "repair it or `freshrank exclude` that day, then clear the task"),
        ),
    ),
    Stage(
        "check",
        "stages.check:check",
        "checking the data",
        inputs=(DATASET,),
        output=CHECKED_DATASET,
        reports_on=("refusal",),
        triage=(
            (
                "**the day differs from recent ones**",
                "deliver it again, or `freshrank readmit` it; clear from `extract`",
            ),
        ),
    ),
    Stage(
        "monitor",
        "stages.monitor:monitor",
        "scoring the day with the live model",
        inputs=(CHECKED_DATASET,),
        output=MONITORED_DATASET,
        needs=("registry", "servers"),
        triage=(("MLflow is down, or a server is when a canary is decided on", "mend it, then clear the task"),),
    ),
    Stage(
        "plan",
        "stages.plan:plan",
        "planning",
        inputs=(CHECKED_DATASET, MONITORED_DATASET),
        output=PLAN,
        triage=(("damaged records, too few rows, or MLflow is down", "follow the message, then clear from `extract`"),),
    ),
    Stage(
        "train",
        "stages.train:train",
        "training",
        inputs=(PLAN,),
        output=MODEL,
        needs=("gpu",),
        grows_with="train_rows",
        triage=(
            ("out of memory", "lower `FRESHRANK_TABLE_MEMORY`, then clear the task"),
            ("out of time", "lower `train.history`, then clear from `extract`"),
            ("the live model's checkpoint is damaged", "clear from `plan`, which then starts from nothing"),
            (
                "it never starts: the `gpu` pool is missing, full or too small",
                "`airflow pools set gpu N GPUs`, one a worker",
            ),
        ),
    ),
    Stage(
        "evaluate",
        "stages.evaluate:evaluate",
        "scoring the holdout",
        inputs=(MODEL,),
        output=EVALUATION,
        needs=("workers",),
        grows_with="holdout_rows",
    ),
    Stage("gate", "stages.gate:gate", "judging", inputs=(EVALUATION,), output=VERDICT, is_short=True),
    Stage(
        "register",
        "stages.register:register",
        "registering in MLflow",
        inputs=(MODEL, EVALUATION, VERDICT),
        output=VERSION,
        needs=("registry",),
        is_short=True,
        reports_on=("success",),
    ),
    Stage(
        "deploy",
        "stages.deploy:deploy",
        "acting on the verdict",
        inputs=(VERSION, VERDICT),
        output=RELEASE,
        needs=("registry", "servers"),
        is_short=True,
        reports_on=("success", "refusal", "failure"),
        triage=(
            ("the live model changed meanwhile", "clear from `plan`"),
            ("**the gate refused the model**", "read `report.html` in its MLflow run"),
            ("a server is down, slow or cannot load it", "mend the server, then clear the task"),
        ),
    ),
)
STAGES = tuple(stage.name for stage in RETRAINING)

SNAPSHOT = Artifact("snapshot", "path")
REFRESH = StageGraph(
    "refresh",
    Stage(
        "snapshot",
        "stages.refresh:snapshot",
        "reading the newest logs",
        inputs=(),
        output=SNAPSHOT,
        needs=("spark",),
        pod="extract",
        triage=(("a file is half written, or many of its rows are unusable", "see its log; the next run tries again"),),
    ),
    Stage(
        "release",
        "stages.refresh:release",
        "putting the snapshot behind the live weights",
        inputs=(SNAPSHOT,),
        output=Artifact("refreshed_model", "path"),
        needs=("servers",),
        pod="deploy",
        triage=(("a server is down, or `serving.max_bundle_gb` is outgrown", "its log says which; clear the task"),),
    ),
)

# Airflow's task `plan` makes the experiment's folder from its form, and `replay` has a task for each variant or trial.
FOLDER, RECORDS, SCORES = Artifact("folder", "folder"), Artifact("records", "path"), Artifact("scores", "path")
EXPERIMENT = StageGraph(
    "experiment",
    Stage("plan", "", "planning", inputs=(), output=FOLDER),
    Stage("extract", "experiments.stages:extract", "extracting records", (FOLDER,), RECORDS, needs=("spark",)),
    Stage("replay", "experiments.stages:replay", "replaying the days", (FOLDER, RECORDS), SCORES, needs=("gpu",)),
    Stage(
        "conclude",
        "experiments.stages:conclude",
        "comparing the variants",
        inputs=(FOLDER, SCORES),
        output=Artifact("findings", "path"),
        needs=("gpu",),
    ),
)

HOUSEKEEPING = StageGraph(
    "housekeeping",
    Stage("housekeeping", "stages.housekeeping:housekeeping", "cleaning up", (), Artifact("removed", "path")),
)
JOBS = {graph.job: graph for graph in (RETRAINING, REFRESH, EXPERIMENT, HOUSEKEEPING)}
