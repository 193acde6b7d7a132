"""The pipelines' freshness, stage times, live quality and incidents, read from the state at each scrape."""

import logging
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from freshrank.operations.incidents import STATE_ERRORS, Incidents
from freshrank.periods import end_of
from freshrank.pipelines import Pipeline, known_pipelines
from freshrank.settings import Settings
from freshrank.state.journal import recent_history, recent_quality
from freshrank.state.releases import ReleaseLog
from freshrank.state.snapshots import live_snapshot

log = logging.getLogger("freshrank")
# Each has the label `pipeline`, and the others that are given here.
GAUGES = {
    "state_readable": ("Whether the pipeline's state could be read.", []),
    "live_version": ("The version that is live.", []),
    "live_since_timestamp_seconds": ("When it went live.", []),
    "live_logs_timestamp_seconds": ("The end of the logs that it was made from.", []),
    "live_features_timestamp_seconds": ("The cutoff of its counters and sequences.", []),
    "live_quality": ("How it did on the newest period that it had not learnt.", ["metric"]),
    "stage_duration_seconds": ("Each stage's time in the newest run that has ended.", ["stage"]),
    "open_incidents": ("The alerts that have not been resolved.", ["kind"]),
}
Sample = tuple[str, list[str], float]


class PipelineMetrics(Collector):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def describe(self) -> list[GaugeMetricFamily]:
        return list(_gauges().values())

    def collect(self) -> Iterator[GaugeMetricFamily]:
        gauges = _gauges()
        for pipeline in known_pipelines(self._settings)[0]:
            try:
                samples: list[Sample] = [*_samples(pipeline), ("state_readable", [], 1)]
            except STATE_ERRORS as error:
                log.warning("%s", error)
                samples = [("state_readable", [], 0)]
            for name, labels, value in samples:
                gauges[name].add_metric([pipeline.spec.name, *labels], value)
        yield from gauges.values()


def _gauges() -> dict[str, GaugeMetricFamily]:
    return {
        name: GaugeMetricFamily(f"freshrank_{name}", meaning, labels=["pipeline", *labels])
        for name, (meaning, labels) in GAUGES.items()
    }


def _samples(pipeline: Pipeline) -> Iterator[Sample]:
    workspace, spec = pipeline.workspace, pipeline.spec
    if live := ReleaseLog(workspace).live:
        yield "live_version", [], live.version
        yield "live_since_timestamp_seconds", [], live.at.timestamp()
        yield "live_logs_timestamp_seconds", [], end_of(live.day, spec.logs.timezone).timestamp()
    if (snapshot := live_snapshot(workspace)) and snapshot.history:
        yield "live_features_timestamp_seconds", [], snapshot.cutoff.timestamp()
    for quality in recent_quality(workspace)[-1:]:
        yield from (("live_quality", [name.removeprefix("live.")], value) for name, value in quality.metrics.items())
    for run in recent_history(workspace, 1)[-1:]:
        yield from (("stage_duration_seconds", [stage], seconds) for stage, seconds in run.seconds.items())
    kinds = Counter[str](incident.alert.kind for incident in Incidents.of(pipeline.settings, spec.name).unresolved())
    yield from (("open_incidents", [kind], count) for kind, count in kinds.items())
