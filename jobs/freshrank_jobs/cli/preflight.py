"""Refuses at once a day whose logs are missing or incomplete, or lack a column. Airflow would take half a minute."""

from collections.abc import Iterable
from datetime import UTC, datetime

from freshrank.errors import InputError
from freshrank.logs.input_files import InputFiles
from freshrank.logs.source import Source
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank_jobs.extract.days import opened

FILES_TRIED = 10


def require_logs(settings: Settings, spec: Spec, day: Period) -> None:
    """A pipeline that has run before keeps the failure in its history."""
    Source(spec.logs).require_begun(day)
    one_day = spec.model_copy(update={"train": spec.train.model_copy(update={"history": "1d"})})
    try:
        opened(one_day, InputFiles.find(one_day, day), FILES_TRIED)
    except InputError as error:
        if (settings.storage / spec.name).exists():
            from freshrank.state.journal import Journal
            from freshrank.state.workspace import open_workspace

            journal = Journal(open_workspace(settings, spec.name))
            journal.fail(journal.begin(day, "extract"), error)
        raise


def require_complete(spec: Spec, days: Iterable[Period]) -> None:
    """A day with no logs at all is left for its run to report."""
    source = Source(spec.logs)
    for day in (day for day in days if source.listing(day).files or not spec.logs.path):
        if cause := source.shortfall(day, datetime.now(UTC), by_hand=True):
            raise InputError(
                f"The logs for {day} are not complete. {cause} "
                "Run an earlier day, or add --partial to learn what is there."
            )
