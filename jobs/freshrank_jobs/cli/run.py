"""`freshrank run` starts the DAG for each day, and shows its progress from the journal."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from rich.status import Status
from rich.text import Text

from freshrank.errors import FreshrankError, InputError, RefusedError
from freshrank.lifecycle.versions import LOST
from freshrank.links import airflow_link, dag_id
from freshrank.periods import Period
from freshrank.pipelines import find_pipelines, remember
from freshrank.settings import Settings
from freshrank.spec.loading import load_spec
from freshrank.stages import RETRAINING, STAGES
from freshrank.state.journal import Attempt, Journal, RunSummary, attempts, history
from freshrank.state.releases import ReleaseLog
from freshrank.state.workspace import Workspace, open_workspace
from freshrank_jobs.cli.console import progress, results
from freshrank_jobs.local.airflow import LocalAirflow, Scheduler
from freshrank_jobs.local.services import recorded_stack


def run_days(settings: Settings, spec_file: Path, days: Sequence[Period], full_retrain: bool = False) -> int:
    """Run the days in order and return the last one's exit code. Only a failure ends the loop."""
    name = load_spec(spec_file).name
    airflow = LocalAirflow(settings, spec_file, settings.serving_url)
    if not airflow.is_ready:
        progress.print("Setting up Airflow's database, which is done once")
        airflow.prepare()
    scheduler = _scheduler(settings, spec_file, name, airflow.password)
    log = airflow_link(settings, dag_id(name)) if scheduler else airflow.log_file
    remember(settings, spec_file)
    with nullcontext(partial(scheduler.run_day, name)) if scheduler else airflow.running(name) as run_day:
        workspace = open_workspace(settings, name)
        for day in days:
            summary = _followed(partial(run_day, day, full_retrain and day == days[0]), workspace, day, log)
            results.print(_sentence(summary, workspace))
    live = ReleaseLog(workspace).live
    if summary.outcome == "promoted" and live and live.version != summary.version:
        results.print(f"That was an earlier run. Version {live.version} has taken its place since, and stays live.")
    return RefusedError.exit_code if summary.outcome in (*LOST, "held") else 0


def _scheduler(settings: Settings, spec_file: Path, name: str, password: str) -> Scheduler | None:
    """Return the scheduler that runs this DAG, if any. It would take over the tasks of a run started beside it."""
    stack = recorded_stack(settings)
    if not stack or not stack.is_running or not (found := Scheduler(stack.url("airflow"), password)).takes(name):
        return None
    for theirs in find_pipelines(settings.model_copy(update={"pipelines": stack.pipelines}))[0]:
        if theirs.spec.name == name and theirs.file.resolve() != spec_file.resolve():
            raise InputError(
                f"Airflow is running {theirs.file.resolve()} as {name}. Pause its DAG, or rename this spec."
            )
    return found


def _followed(
    run_day: Callable[[Callable[[], None]], None], workspace: Workspace, day: Period, log: object
) -> RunSummary:
    with progress.status(Text(f"{day}  starting Airflow"), refresh_per_second=4) as spinner:
        follower = _Follower(workspace, day, spinner)
        try:
            run_day(follower.show_news)
        except KeyboardInterrupt:
            for attempt in follower.attempts():
                if attempt.seconds is None:
                    interruption = FreshrankError(f"Interrupted in {attempt.stage}. Run the day again to go on.")
                    Journal(workspace).fail(attempt, interruption)
            raise
        follower.show_news()
    made = follower.attempts()
    failed = [attempt for attempt in {attempt.stage: attempt for attempt in made}.values() if attempt.failure]
    if not (failed or (made and made[-1].stage == STAGES[-1] and made[-1].published)):
        raise FreshrankError(f"Airflow stopped before the run of {day} had ended. See {log}.")
    last = (failed or made)[-1]
    if last.failure and not last.failure.is_refusal:
        error = FreshrankError(last.failure.message + (f" (Log: {log})" if last.failure.retryable else ""))
        error.exit_code = last.failure.exit_code
        raise error
    run = last.source if RETRAINING[last.stage].has_run else None
    return [summary for summary in history(workspace, day) if summary.run == run][-1]


class _Follower:
    def __init__(self, workspace: Workspace, day: Period, spinner: Status) -> None:
        self._workspace, self._day, self._spinner = workspace, day, spinner
        self._earlier = {attempt.id for attempt in attempts(workspace, day)}
        self._shown: set[str] = set()

    def attempts(self) -> list[Attempt]:
        return [attempt for attempt in attempts(self._workspace, self._day) if attempt.id not in self._earlier]

    def show_news(self) -> None:
        for attempt in self.attempts():
            line = f"{self._day}  {RETRAINING[attempt.stage].activity}"
            if attempt.seconds is None:
                self._spinner.update(Text(line))
            elif attempt.id not in self._shown:
                self._shown.add(attempt.id)
                failed = attempt.failure and not attempt.failure.is_refusal
                progress.print(f"{line:<48}{attempt.seconds:6.1f} s{'  failed' if failed else ''}", style="dim")


def _sentence(summary: RunSummary, workspace: Workspace) -> str:
    version = f" version {summary.version}" if summary.version else ""
    text = f"{summary.day}: {summary.outcome}{version}. {summary.reason} {summary.start or ''}".rstrip()
    if summary.rows.rejected:
        reasons = "; ".join(f"{reason} in {rows:,}" for reason, rows in summary.rejected_by_reason.items())
        text += f"\nOf {summary.rows.read:,} rows read, {summary.rows.rejected:,} were unusable: {reasons}."
        text += f" They are kept in {workspace.rejected}."
    if summary.rows.duplicates:
        text += f"\nOf {summary.rows.read:,} rows read, {summary.rows.duplicates:,} were duplicates, and count once."
    return text + "".join(f"\nWarning: {note}" for note in summary.notes)
