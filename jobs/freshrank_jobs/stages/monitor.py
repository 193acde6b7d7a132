"""Measures the live model on the new day before anything learns from it, and decides on a canary's challenger."""

import logging
from dataclasses import replace

from freshrank.errors import PermanentError
from freshrank.evaluation.live_quality import LiveQuality
from freshrank.lifecycle.versions import Version, baseline_for
from freshrank.operations.model_alerts import report_quality
from freshrank.periods import day_number, end_of
from freshrank.state.journal import recent_quality
from freshrank.state.releases import ReleaseLog, challenger_of
from freshrank.state.runs import Versions
from freshrank_jobs.context import Context
from freshrank_jobs.release.challenger import decide_on_challenger

log = logging.getLogger("freshrank")


def monitor(context: Context) -> str:
    workspace, dataset = context.workspace, context.dataset()
    context = replace(context, spec=context.spec.with_found_crosses(dataset.found_crosses))
    if (served := baseline_for(context.day, Versions(workspace).around(context.day))) is None:
        return context.source
    # A day that a later release has overtaken is measured for the record, and pages nobody.
    is_current = (live := ReleaseLog(workspace).live) is not None and live.version == served.number
    if (quality := _measured(context, served, is_current)) is None:
        return context.source
    log.info("%s", " ".join(quality.sentences))
    if is_current and quality.day == recent_quality(workspace)[-1].day:
        report_quality(context.settings, context.spec, quality)
        if quality.readout and context.spec.release.mode == "canary":
            decide_on_challenger(context.settings, context.spec, quality.day, quality.readout)
    step = round(day_number(quality.day) * (24 if context.spec.logs.hourly else 1))
    moment = end_of(quality.day, context.spec.logs.timezone)
    context.registry().log_live_quality(quality.version, quality.metrics, step, moment)
    return context.source


def _measured(context: Context, served: Version, is_current: bool) -> LiveQuality | None:
    """Measure each delivery of a day once. What no retry can mend is no reason to go without a new model."""
    workspace, known = context.workspace, context.workspace.documents.get(LiveQuality, context.day)
    if known and known.revision == context.dataset().revisions[context.day]:
        return known
    from freshrank_jobs.training.live_quality import measure_day

    challenger = challenger_of(workspace) if is_current else None
    try:
        quality = measure_day(
            context,
            served,
            challenger if challenger and challenger.version.day < context.day else None,
            recent_quality(workspace, before=context.day),
        )
    except PermanentError as error:
        log.warning("The live model's quality was not measured. %s", error)
        return None
    workspace.documents.put(context.day, quality)
    return quality
