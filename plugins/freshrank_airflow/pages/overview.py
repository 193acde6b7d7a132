"""Gathers what the Models page shows of one pipeline. Each part is read only if the page asks for it."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from itertools import islice

from markupsafe import Markup

from freshrank import links
from freshrank.errors import error_summary
from freshrank.evaluation.explanation import Explanation
from freshrank.evaluation.live_quality import LiveQuality
from freshrank.evaluation.readout import Readout
from freshrank.evaluation.results import CANDIDATE, Evaluation
from freshrank.lifecycle.quarantine import Decision, in_force
from freshrank.lifecycle.versions import Release
from freshrank.operations.alerts.incident_store import Incident, IncidentStore
from freshrank.operations.alerts.incidents import STATE_ERRORS
from freshrank.operations.forecast import RuntimeEstimator
from freshrank.operations.quality_plots import offline_plots, quality_plots
from freshrank.periods import end_of
from freshrank.pipelines import Pipeline
from freshrank.state.events import Event, events_before
from freshrank.state.history import recent_history
from freshrank.state.holds import Challenger, challenger_of
from freshrank.state.live_quality import recent_quality
from freshrank.state.quarantine import Quarantine
from freshrank.state.releases import PENDING, RELEASE_LEASE, PendingRelease, ReleaseLog
from freshrank.state.runs import Run
from freshrank.state.snapshots import live_snapshot
from freshrank.state.workspace import Workspace
from freshrank_airflow.pages.airflow_state import ActiveRun, active_runs, is_paused
from freshrank_airflow.pages.progress import Progress, progress_of

PERIODS_PLOTTED, MOST_LISTED = 30, 5


@dataclass(frozen=True)
class Overview:
    pipeline: Pipeline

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
            _ = self.live, self.incidents, self.challenger, self.auc, self.under_way, self.last_failure
        except STATE_ERRORS as error:
            return error_summary(error)
        return None

    @property
    def urgency(self) -> int:
        if self.damage or any(each.alert.pages for each in self.incidents):
            return 2
        return int(bool(self.incidents or self.challenger or self.last_failure or self.is_paused is not False))

    @cached_property
    def is_paused(self) -> bool | None:
        return is_paused(self.dag_id)

    @cached_property
    def live(self) -> Release | None:
        return ReleaseLog(self.workspace).live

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

    @property
    def pending(self) -> str | None:
        if (pending := self.workspace.documents.get(PendingRelease, PENDING)) is None:
            return None
        what = f"A change to version {pending.change.version}" if pending.change else "A refresh"
        if self.workspace.is_leased(RELEASE_LEASE):
            return f"{what} is being made on the servers."
        return f"{what} was cut short on the servers. The next run or override finishes or undoes it."

    @cached_property
    def challenger(self) -> Challenger | None:
        return challenger_of(self.workspace)

    @property
    def readout(self) -> Readout | None:
        found = self.quality[-1].readout if self.quality else None
        return found if found and self.challenger and {*found.challengers} & {*self.challenger.hold.trial} else None

    @cached_property
    def alerts(self) -> IncidentStore:
        return IncidentStore(self.workspace)

    @cached_property
    def incidents(self) -> list[Incident]:
        return self.alerts.worth_showing()

    @cached_property
    def last_failure(self) -> str | None:
        """Say so if the newest day's run was refused or failed. One that a person started raises no incident."""
        ended = [run for run in recent_history(self.workspace, 1)[-1:] if run.outcome in ("failed", "refused")]
        served = [each.day for each in (self.live, self.challenger and self.challenger.version) if each]
        told = [day for each in self.incidents for day in each.days] + [each.day for each in self.under_way]
        if not ended or ended[0].day in told or any(day >= ended[0].day for day in served):
            return None
        return f"The run for {ended[0].day} {'failed' if ended[0].outcome == 'failed' else 'was refused'}."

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
        """List the days that are in quarantine, the newest first."""
        quarantine = Quarantine(self.workspace)
        return [each for _, each in sorted(in_force([*quarantine.decisions(), *quarantine.pending()], {}).items())][
            ::-1
        ]

    @cached_property
    def quality(self) -> list[LiveQuality]:
        return recent_quality(self.workspace)

    @cached_property
    def plots(self) -> list[Markup]:
        scored = {run.day: run for run in recent_history(self.workspace, PERIODS_PLOTTED) if run.auc is not None}
        found = {day: Run(self.workspace, run.run or "").get(Evaluation) for day, run in scored.items()}
        refused = [day for day, run in scored.items() if run.outcome == "refused"]
        return offline_plots({day: each for day, each in found.items() if each}, refused) + quality_plots(self.quality)

    @property
    def explanation(self) -> Explanation | None:
        return self._evaluation.explanation if self._evaluation else None

    @cached_property
    def experiments(self) -> list[Event]:
        return list(islice(events_before(self.workspace, "experiment", datetime.now(UTC)), MOST_LISTED))

    def mlflow(self, page: str | None) -> str | None:
        return page and links.mlflow_link(self.pipeline.settings, page)

    def links_of(self, run: str) -> dict[str, str]:
        return Run(self.workspace, run).links(self.pipeline.settings)

    @cached_property
    def _evaluation(self) -> Evaluation | None:
        return Run(self.workspace, self.live.run).get(Evaluation) if self.live else None
