"""How `freshrank check` tests the parts of a deployment, on Airflow's side and on the stages'."""

from collections.abc import Callable, Mapping

from freshrank.errors import FreshrankError, error_summary
from freshrank.settings import Settings
from freshrank.state.workspace import open_workspace

# A check returns what it found, or None if that part is not in use. It raises if the part does not work.
ServiceCheck = Callable[[], str | None]


def report(checks: Mapping[str, ServiceCheck], say: Callable[[str], object]) -> list[str]:
    """Say a line for each part, and return the names of those that do not work."""
    failed = []
    for part, check in checks.items():
        try:
            finding = check()
        except (FreshrankError, OSError) as error:
            finding = f"FAILED: {error_summary(error)}"
            failed.append(part)
        if finding:
            say(f"{part:<15}{finding}")
    return failed


def database(settings: Settings, pipeline: str) -> str:
    workspace = open_workspace(settings, pipeline)
    with workspace.lease("check"):
        return f"{workspace.database.address} can be written"
