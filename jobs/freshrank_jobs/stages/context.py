"""What every stage is given."""

from dataclasses import dataclass
from datetime import datetime

from freshrank.errors import PermanentError
from freshrank.journal import Attempt
from freshrank.periods import Period
from freshrank.registry import Registry
from freshrank.runs import Run
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.window import Window, extraction_settings
from freshrank.workspace import Workspace


@dataclass(frozen=True)
class Context:
    settings: Settings
    spec: Spec
    day: Period
    source: str = ""  # what the stage before published
    full_retrain: bool = False
    due: datetime | None = None  # the end of the run's window
    attempt: Attempt | None = None

    @property
    def workspace(self) -> Workspace:
        return Workspace.of(self.settings, self.spec.name)

    def window(self) -> Window:
        """For the stages between extraction and planning."""
        window = Window.read(self.workspace.window(self.source))
        if window.settings != extraction_settings(self.spec):
            raise PermanentError("The spec has changed since these records were extracted. Run again, from `extract`.")
        return window

    def run(self) -> Run:
        """For the stages after planning. They follow the spec in the run's plan, whatever has been edited since."""
        return Run(self.workspace, self.source)

    def registry(self) -> Registry:
        return Registry(self.settings, self.spec.name)
