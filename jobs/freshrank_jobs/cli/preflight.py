"""Refuses at once a day without logs, or without a column of the spec. Airflow and Spark would take half a minute."""

from freshrank.errors import InputError
from freshrank.logs.input_files import InputFiles
from freshrank.logs.sources import require_begun
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank_jobs.extract.days import opened

FILES_TRIED = 10


def require_logs(settings: Settings, spec: Spec, day: Period) -> None:
    """A pipeline that has run before keeps the failure in its history."""
    require_begun(spec.logs, day)
    one_day = spec.model_copy(update={"train": spec.train.model_copy(update={"history": "1d"})})
    try:
        opened(one_day, InputFiles.find(one_day, day), FILES_TRIED)
    except InputError as error:
        if (settings.storage / spec.name).exists():
            from freshrank.state.journal import Journal
            from freshrank.state.opening import open_workspace

            journal = Journal(open_workspace(settings, spec.name))
            journal.fail(journal.begin(day, "extract"), error)
        raise
