"""Acts on the verdict: a model that passed goes from the registry to the server, and becomes the champion."""

from freshrank.errors import FreshrankError, PermanentError, RefusedError
from freshrank.gate import Verdict
from freshrank.lineage import newest_ever_live, release_decision
from freshrank.registry import Registry, Version
from freshrank.runs import Outcome, Run
from freshrank.serving_client import ServingClient
from freshrank_jobs.local.model_server import model_server
from freshrank_jobs.serving_folder import ServingFolder
from freshrank_jobs.stages.context import Context


def deploy(context: Context) -> str:
    run = context.run()
    verdict = Verdict.read(run.verdict_file)
    if not verdict.passed:
        Outcome(outcome="refused", reason=verdict.reason).write(run.outcome_file)
        raise RefusedError(verdict.reason)
    with run.workspace.lock("release"):
        _release(context, run, verdict).write(run.outcome_file)
    return run.name


def _release(context: Context, run: Run, verdict: Verdict) -> Outcome:
    registry = context.registry()
    versions = registry.versions()
    ours = next((version for version in versions if version.run == run.name), None)
    if ours is None:
        raise FreshrankError(f"The registry has no version for the run {run.name}. Run the day again.")
    match release_decision(ours, run.plan.rival, versions), newest_ever_live(versions):
        case "leave", _:
            return Outcome(outcome="promoted", reason=verdict.reason)
        case "archive", Version(number=number, day=day):
            reason = f"It passed the gate, but version {number}, of {day}, is newer."
            registry.record_outcome(ours, "archived", reason)
            return Outcome(outcome="archived", reason=reason)
        case "outdated", _:
            raise PermanentError(
                "Another version was promoted while this run trained. Run again, from `plan`, to face it."
            )
    _serve(context, registry, ours)
    registry.record_outcome(ours, "promoted", verdict.reason)
    for other in versions:
        if other.day == ours.day and other.outcome == "promoted" and other != ours:
            registry.record_outcome(other, "archived", f"Version {ours.number}, of the same day, replaced it.")
    registry.make_champion(ours.number)
    return Outcome(outcome="promoted", reason=verdict.reason)


def _serve(context: Context, registry: Registry, version: Version) -> None:
    name, folder = context.spec.name, ServingFolder(context.settings)
    folder.stage(name, version.number, version.run, lambda target: registry.download(version.number, target))
    with model_server(context.settings) as url:
        folder.make_stable(name, version.number, ServingClient(url, name))
