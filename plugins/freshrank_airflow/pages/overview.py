"""Gathers what the Models page shows of one pipeline. Each part is read only if the page asks for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from itertools import islice
from typing import TypeVar

from markupsafe import Markup

from freshrank import links
from freshrank.errors import DamagedError, error_summary
from freshrank.evaluation.live_quality import LiveQuality, Readout
from freshrank.evaluation.results import CANDIDATE, Evaluation, Explanation
from freshrank.lifecycle.plan import DatasetVersion
from freshrank.lifecycle.quarantine import Decision, in_force
from freshrank.lifecycle.versions import LOST, Release, Version
from freshrank.operations.incidents import STATE_ERRORS, Incident, IncidentStore
from freshrank.operations.plots import offline_plots, quality_plots
from freshrank.operations.schedule import RuntimeEstimator
from freshrank.periods import end_of
from freshrank.pipelines import Pipeline
from freshrank.state.journal import Event, events_before, history_before, recent_history, recent_quality
from freshrank.state.quarantine import Quarantine
from freshrank.state.releases import (
    PENDING,
    RELEASE_LEASE,
    Challenger,
    PendingRelease,
    ReleaseLog,
    challenger_of,
    live_snapshot,
)
from freshrank.state.runs import Run
from freshrank.state.workspace import Workspace
from freshrank_airflow.pages.progress import ActiveRun, Progress, active_runs, is_paused, progress_of

PERIODS_PLOTTED, MOST_LISTED = 30, 5
T = TypeVar("T")


@dataclass(frozen=True)
class Overview:
    pipeline: Pipeline
    unreadable: list[str] = field(default_factory=list)

    def unless_damaged(self, read: Callable[[], T]) -> T | None:
        """Read a part of the history. Damage to an old record must not take away the buttons."""
        try:
            return read()
        except DamagedError as error:
            self.unreadable.append(str(error))
            return None

    @property
    def name(self) -> str:
        return self.pipeline.spec.name

    @property
    def dag_id(self) -> str:
        return links.dag_id(self.name)

    @cached_property
    def workspace(self) -> Workspace:
        return self.pipeline.workspace

    @cached_property
    def damage(self) -> str | None:
        """Say why the list of all pipelines cannot show this one, which must not keep it from showing the others."""
        try:
            _ = self.live, self.incidents, self.challenger, self.auc, self.under_way, self.last_failure, self.pending
        except STATE_ERRORS as error:
            return error_summary(error)
        return None

    @property
    def urgency(self) -> int:
        if self.damage or any(incident.alert.pages for incident in self.incidents):
            return 2
        is_late, is_off = any(run.is_at_risk for run in self.under_way), self.is_paused is not False
        return int(any([self.incidents, self.challenger, self.last_failure, self.cut_short, is_late, is_off]))

    @cached_property
    def is_paused(self) -> bool | None:
        return is_paused(self.dag_id)

    @cached_property
    def live(self) -> Release | None:
        return ReleaseLog(self.workspace).live

    @cached_property
    def fallbacks(self) -> list[Version]:
        return ReleaseLog(self.workspace).rollback_targets()

    def logs_ended(self, live: Release) -> datetime:
        return end_of(live.day, self.pipeline.spec.logs.timezone)

    @property
    def features_as_of(self) -> datetime | None:
        return snapshot.cutoff if (snapshot := live_snapshot(self.workspace)) and snapshot.history else None

    @cached_property
    def auc(self) -> tuple[float, str] | None:
        """Return the live model's newest AUC, and the rows that it was measured on."""
        if not self.live:
            return None
        for _, day in islice(self.workspace.documents.descending(LiveQuality), 1):
            if day.version == self.live.version and math.isfinite(day.auc):
                return day.auc, f"on {day.day}"
        return (self._evaluation.main[CANDIDATE].auc, "on its holdout") if self._evaluation else None

    @cached_property
    def pending(self) -> str | None:
        """Name the change that the servers are in the middle of."""
        if (pending := self.workspace.documents.get(PendingRelease, PENDING)) is None:
            return None
        return f"A change to version {pending.change.version}" if pending.change else "A refresh"

    @cached_property
    def cut_short(self) -> bool:
        return bool(self.pending) and not self.workspace.is_leased(RELEASE_LEASE)

    @cached_property
    def challenger(self) -> Challenger | None:
        return challenger_of(self.workspace)

    @property
    def readout(self) -> Readout | None:
        newest = self.quality[-1].readout if self.quality else None
        return (
            newest
            if newest and self.challenger and {*newest.challengers} & {*self.challenger.hold.challengers}
            else None
        )

    @cached_property
    def alerts(self) -> IncidentStore:
        return IncidentStore(self.workspace)

    @cached_property
    def incidents(self) -> list[Incident]:
        return self.alerts.worth_showing()

    @cached_property
    def last_failure(self) -> str | None:
        """Say so if the last run was refused or failed. One that a person started raises no incident."""
        last = islice(history_before(self.workspace, datetime.now(UTC)), 1)
        ended = [run for _, run in last if run.outcome in ("failed", *LOST)]
        served = [version.day for version in (self.live, self.challenger and self.challenger.version) if version]
        told = [day for incident in self.incidents for day in incident.days] + [run.day for run in self.under_way]
        if not ended or ended[0].day in told or any(day >= ended[0].day for day in served):
            return None
        return f"The run for {ended[0].day} {'' if ended[0].outcome == 'failed' else 'was '}{ended[0].outcome}."

    @cached_property
    def notes(self) -> list[str]:
        """Say what may be wrong with the rows of the newest day's run."""
        return [f"{run.day}: {note}" for run in recent_history(self.workspace, 1)[-1:] for note in run.notes]

    @cached_property
    def under_way(self) -> list[Progress]:
        runs = active_runs(self.dag_id, MOST_LISTED)
        estimator = RuntimeEstimator.recent(self.workspace) if runs else None
        return [progress_of(self.pipeline, run, estimator) for run in runs]

    @cached_property
    def overrides_under_way(self) -> list[ActiveRun]:
        return active_runs(links.override_dag_id(self.name), MOST_LISTED)

    @cached_property
    def excluded(self) -> list[Decision]:
        """List the days that a run would learn if they were not in quarantine, the newest first."""
        quarantine, newest = Quarantine(self.workspace), islice(self.workspace.documents.descending(DatasetVersion), 1)
        revisions = next((dataset.revisions for _, dataset in newest), {})
        holding = in_force([*quarantine.decisions(), *quarantine.pending()], revisions)
        return [holding[day] for day in sorted(holding, reverse=True) if day >= min(revisions, default="")]

    @cached_property
    def quality(self) -> list[LiveQuality]:
        return recent_quality(self.workspace)

    @cached_property
    def plots(self) -> list[Markup]:
        scored = {run.day: run for run in recent_history(self.workspace, PERIODS_PLOTTED) if run.auc is not None}
        loaded = {day: Run(self.workspace, run.run or "").get(Evaluation) for day, run in scored.items()}
        refused = [day for day, run in scored.items() if run.outcome in LOST]
        return offline_plots(
            {day: evaluation for day, evaluation in loaded.items() if evaluation}, refused
        ) + quality_plots(self.quality)

    @property
    def explanation(self) -> Explanation | None:
        return self._evaluation.explanation if self._evaluation else None

    @cached_property
    def experiments(self) -> list[Event]:
        return list(islice(events_before(self.workspace, "experiment", datetime.now(UTC)), MOST_LISTED))

    @property
    def versions_link(self) -> str | None:
        return links.mlflow_link(self.pipeline.settings, f"/models/{self.name}")

    def report_of(self, experiment: Event) -> str | None:
        return experiment.mlflow_page and links.report_link(self.pipeline.settings, experiment.mlflow_page)

    def links_of(self, run: str) -> dict[str, str]:
        return Run(self.workspace, run).links(self.pipeline.settings)

    @cached_property
    def _evaluation(self) -> Evaluation | None:
        return Run(self.workspace, self.live.run).get(Evaluation) if self.live else None
