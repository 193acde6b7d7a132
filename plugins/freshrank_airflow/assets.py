"""The assets that other DAGs can follow, and what starts a retraining DAG."""

from typing import Any

from airflow.sdk import Asset, AssetAlias, Context, CronTriggerTimetable

from freshrank.lifecycle.plan import DatasetVersion
from freshrank.pipelines import Pipeline
from freshrank.spec import Spec
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Versions


def trigger(spec: Spec) -> Any:
    if name := spec.schedule.asset:
        # Not `Asset.ref`: a run that one of those starts is not told of its events.
        return [Asset(name, spec.schedule.asset_uri or name)]
    return CronTriggerTimetable(spec.cron, timezone=spec.logs.timezone)


def features(spec: Spec) -> Asset:
    return Asset(f"freshrank/{spec.name}/features")


def model_if_live(spec: Spec) -> AssetAlias:
    """Return the outlet for releases. It is an alias, since an asset would get an event whenever its task succeeds."""
    return AssetAlias(f"freshrank/{spec.name}/releases")


def challenger(spec: Spec) -> Asset:
    return Asset(f"freshrank/{spec.name}/challenger")


def tell_if_held(pipeline: Pipeline, context: Context, run: str | None) -> None:
    if (held := Versions(pipeline.workspace).held()) and held.run == run:
        extra: Any = {"day": held.day, "version": held.number}
        context["outlet_events"][model_if_live(pipeline.spec)].add(challenger(pipeline.spec), extra)


def tell_of_features(pipeline: Pipeline, context: Context, dataset_name: str) -> None:
    """Add the day and the place of its records to the task's event."""
    dataset = pipeline.workspace.documents.require(DatasetVersion, dataset_name)
    records = pipeline.workspace.revision(dataset.day, dataset.revisions[dataset.day])
    context["outlet_events"][features(pipeline.spec)].extra = {"day": dataset.day, "records": str(records.location)}


def tell_if_live(pipeline: Pipeline, context: Context, run: str | None = None, by: str | None = None) -> None:
    """Emit an event if the live model changed during this DAG run: to the model of `run` and through `by`, if given."""
    live, began = ReleaseLog(pipeline.workspace).live, context["dag_run"].start_date
    if live and began and live.at >= began and run in (None, live.run) and by in (None, live.by):
        model = Asset(f"freshrank/{pipeline.spec.name}/model")
        extra: Any = {"day": live.day, "version": live.version, "action": live.action}
        context["outlet_events"][model_if_live(pipeline.spec)].add(model, extra)
