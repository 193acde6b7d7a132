"""What a stage declares, and the graph that the stages' inputs and outputs form."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

Need = Literal["logs", "spark", "gpu", "workers", "registry", "servers"]
Measure = Literal["log_bytes", "train_rows", "holdout_rows"]
Result = Literal["success", "refusal", "failure"]


@dataclass(frozen=True)
class Artifact:
    """A type of thing that one stage publishes and others take. Stages pass it on by its name."""

    name: str
    kind: Literal["path", "dataset", "run"]  # what that name refers to


@dataclass(frozen=True)
class Stage:
    """The function of the same name in `freshrank_jobs.stages.NAME` does the work.

    Attributes:
        activity: What the progress display says while it runs.
        needs: What it uses besides the pipeline's state. A stage that needs `logs` waits for them, and does no work.
            One that needs `workers` runs where training does, if training has several.
        grows_with: The size that its time is proportional to, for the forecast.
        is_short: Whether it has a fixed timeout, instead of the whole window.
        reports_on: The results after which the run's report in MLflow is written.
        triage: For Airflow's notes, each usual cause of a failure and what to do about it.
    """

    name: str
    activity: str
    inputs: tuple[Artifact, ...]
    output: Artifact
    needs: tuple[Need, ...] = ()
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

    def __init__(self, *stages: Stage) -> None:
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
        """Return the cost of the dearest way from the start of this stage to the end of the run."""
        return cost(self[name]) + max(
            (self.longest_path(stage.name, cost) for stage in self.downstream(name)), default=0
        )
