"""Gathers what the Models page shows of one pipeline."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

from freshrank import links
from freshrank.evaluation.live_quality import LiveQuality
from freshrank.lifecycle.versions import Release, Version
from freshrank.operations.alerts.incident_store import Incident
from freshrank.operations.alerts.incidents import Incidents
from freshrank.operations.quality_plots import quality_plots
from freshrank.periods import end_of
from freshrank.pipelines import Pipeline
from freshrank.stages.declarations import STAGES
from freshrank.state.history import RunSummary, recent_history
from freshrank.state.live_quality import recent_quality
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run
from freshrank.state.versions import Versions
from freshrank.state.workspace import Workspace

DAYS_SHOWN = 30


@dataclass(frozen=True)
class Overview:
    pipeline: Pipeline
    stages = STAGES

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
    def live(self) -> Release | None:
        return ReleaseLog(self.workspace).live

    def ages(self, live: Release) -> tuple[float, float]:
        """Return the seconds since this release went live, and since its logs ended."""
        now = datetime.now(UTC)
        return (now - live.at).total_seconds(), (
            now - end_of(live.day, self.pipeline.spec.logs.timezone)
        ).total_seconds()

    @cached_property
    def challenger(self) -> Version | None:
        return Versions(self.workspace).held()

    @cached_property
    def quality(self) -> list[LiveQuality]:
        return recent_quality(self.workspace)

    @property
    def quality_plots(self) -> str:
        return quality_plots(self.quality)

    @cached_property
    def incidents(self) -> list[Incident]:
        return Incidents.of(self.pipeline.settings, self.name).unresolved()

    @cached_property
    def runs(self) -> list[RunSummary]:
        return recent_history(self.workspace, DAYS_SHOWN)

    @cached_property
    def rolled_back(self) -> set[str]:
        return {version.run for version in Versions(self.workspace).rolled_back()}

    @cached_property
    def scored(self) -> list[RunSummary]:
        """List the last scored run of each day."""
        return list({run.day: run for run in self.runs if run.auc is not None}.values())

    @cached_property
    def auc_ticks(self) -> list[float]:
        """Choose round ticks for the axis, which span every AUC shown."""
        aucs = [auc for run in self.scored for auc in (run.auc, run.baseline_auc) if auc is not None]
        step = next(step for step in (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25) if max(aucs) - min(aucs) <= 4 * step)
        return [at * step for at in range(math.floor(min(aucs) / step), math.floor(max(aucs) / step) + 2)]

    @property
    def window_seconds(self) -> float:
        return self.pipeline.spec.schedule.window_length.total_seconds()

    def links_of(self, summary: RunSummary) -> dict[str, str]:
        return Run(self.workspace, summary.run or "").links(self.pipeline.settings)

    @property
    def versions_link(self) -> str | None:
        return links.mlflow_link(self.pipeline.settings, f"/models/{self.name}")
