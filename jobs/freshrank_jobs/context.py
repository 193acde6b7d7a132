"""The context that every stage function is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Literal, Self

from freshrank.clients.registry import Registry
from freshrank.clients.spark import jvm_bytes
from freshrank.errors import PermanentError
from freshrank.lifecycle.plan import DatasetVersion
from freshrank.logs.input_files import extraction_settings
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.stages import Artifact, Stage
from freshrank.state.journal import Attempt
from freshrank.state.runs import Run
from freshrank.state.schedule import Deadline, deadlines_of
from freshrank.state.workspace import Workspace, open_workspace
from freshrank_jobs.spark import spark_context, start_local_spark

Engine = Literal["indexed-job", "spark"]


@dataclass(frozen=True)
class Context:
    settings: Settings
    spec: Spec
    day: Period = ""  # only retraining has one
    source: str = ""  # the name of the stage's first input, and of any other that `inputs` lacks
    full_retrain: bool = False
    due: datetime | None = None  # the end of the run's window
    attempt: Attempt | None = None
    inputs: Mapping[Artifact, str] = field(default_factory=dict)
    wait_until: datetime | None = None  # for logs that are not complete; without it, they are taken as they are
    engine: Engine | None = None  # what has started the hosts of a training, or is to start them
    has_spark: bool = False  # whether spark-submit or a pod's settings name one; otherwise a local one is started
    in_process: bool = False  # then only SQL goes to Spark, however large the logs are
    number: int = 0  # which of an experiment's replays this is
    is_backtest: bool = False  # then no stage touches MLflow or the model servers, and nothing is exported

    @cached_property
    def workspace(self) -> Workspace:
        return open_workspace(self.settings, self.spec.name)

    @property
    def deadline(self) -> Deadline | None:
        if not (due := self.due):
            return None
        # The two times differ if the spec's window has been edited since the run began.
        return min(deadlines_of(self.workspace, self.day), key=lambda each: abs(each.due - due), default=None)

    def given(self, stage: Stage, published: Mapping[Artifact, str]) -> Self:
        """Return the context for a stage, with its inputs taken from what other stages have published."""
        inputs = {artifact: published[artifact] for artifact in stage.inputs}
        return replace(self, source=next(iter(inputs.values()), ""), inputs=inputs)

    def dataset(self, artifact: Artifact | None = None) -> DatasetVersion:
        """Open an input of the kind `dataset`, by default the first."""
        dataset = self.workspace.documents.require(DatasetVersion, self._name(artifact))
        if dataset.settings != extraction_settings(self.spec.with_found_crosses(dataset.found_crosses)):
            raise PermanentError("The spec has changed since these records were extracted. Run again, from `extract`.")
        return dataset

    def run(self, artifact: Artifact | None = None) -> Run:
        """Open an input of the kind `run`, by default the first. Its plan has the spec as it was at planning."""
        return Run(self.workspace, self._name(artifact))

    def registry(self) -> Registry:
        return Registry(self.settings, self.spec.name)

    def start_spark(self, input_bytes: int = 0) -> None:
        if not self.has_spark:
            start_local_spark(self.settings, jvm_bytes(self.spec.logs, input_bytes))
        spark_context(f"freshrank {self.spec.name} {self.day}")

    def _name(self, artifact: Artifact | None) -> str:
        return self.inputs.get(artifact, self.source) if artifact else self.source
