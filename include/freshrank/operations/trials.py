"""How `freshrank check` tries the parts of a deployment, on Airflow's side and on the stages'."""

from collections.abc import Callable, Mapping

from freshrank.errors import FreshrankError, error_summary
from freshrank.settings import Settings
from freshrank.state.opening import open_workspace

# A trial returns what it found, or None if that part is not in use. It raises if the part does not work.
Trial = Callable[[], str | None]


def report(trials: Mapping[str, Trial], say: Callable[[str], object]) -> list[str]:
    """Say a line for each part, and return the names of those that do not work."""
    failed = []
    for part, trial in trials.items():
        try:
            found = trial()
        except (FreshrankError, OSError) as error:
            found = f"FAILED: {error_summary(error)}"
            failed.append(part)
        if found:
            say(f"{part:<15}{found}")
    return failed


def database(settings: Settings, pipeline: str) -> str:
    workspace = open_workspace(settings, pipeline)
    with workspace.lease("check"):
        return f"{workspace.database.address} can be written"
