"""What Airflow runs for a task, and how that ended. Neither says where it ran."""

from dataclasses import dataclass
from pathlib import Path

from freshrank.errors import InputError, OutOfMemoryError, RefusedError
from freshrank.stages import Need
from freshrank.storage.documents import Value

# Among a command's arguments, this stands for the spec's file.
SPEC = "{spec}"
RUNNER, CLI, REMOTE = "freshrank_jobs.stages.runner", "freshrank_jobs.cli", "freshrank_jobs.remote.main"
# A runner that takes one command after another prints this, with an exit code, at the end of each.
ENDED = "\0ended "


@dataclass(frozen=True)
class Command:
    """`python -m MODULE ARGUMENTS`.

    Attributes:
        pod: The name of its pod template, after that of the Helm release.
        needs: As a stage's. With `servers`, it needs time to put them back when it is stopped.
        hosts: How many pods or Spark executors run it together.
        workers: How many training workers each has.
        unset: The pod's variables that it is to do without.
    """

    module: str
    arguments: list[str]
    pod: str
    needs: tuple[Need, ...] = ()
    hosts: int = 1
    workers: int = 1
    unset: tuple[str, ...] = ()

    @property
    def variables(self) -> dict[str, str]:
        """The settings that Airflow decides for another machine, since it has taken pool slots by them."""
        counts = {"FRESHRANK_TRAIN_HOSTS": str(self.hosts), "FRESHRANK_TRAIN_WORKERS": str(self.workers)}
        return counts | dict.fromkeys(self.unset, "")

    def arguments_with(self, spec_file: Path) -> list[str]:
        return [str(spec_file) if argument == SPEC else argument for argument in self.arguments]


class Ending(Value):
    exit_code: int  # negative for a signal
    cause: str = ""  # the last line of output, or what Kubernetes did
    is_out_of_memory: bool = False

    def require_success(self) -> None:
        """Raise the error that the exit code stands for."""
        cause = self.cause or f"it exited with {self.exit_code}."
        if self.is_out_of_memory:
            raise OutOfMemoryError(cause)
        for error in (InputError, RefusedError):
            if self.exit_code == error.exit_code:
                raise error(cause)
        if self.exit_code < 0:
            raise ChildProcessError(f"it was killed by signal {-self.exit_code}.")
        if self.exit_code:
            raise ChildProcessError(cause)
