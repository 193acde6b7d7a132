"""`freshrank init` samples the logs and drafts a spec for them."""

from dataclasses import replace
from functools import partial

from pydantic import ValidationError

from freshrank.errors import InputError
from freshrank.settings import Settings
from freshrank.spec.logs import Logs
from freshrank_jobs.cli.console import progress
from freshrank_jobs.onboarding.draft import day_to_run, draft
from freshrank_jobs.onboarding.sample import take_sample
from freshrank_jobs.onboarding.times import absolute, is_named_for_export, path_pattern, zone_of
from freshrank_jobs.spark import local_session


def drafted_spec(settings: Settings, path: str, label: str, told: dict[str, object]) -> str:
    """Return the text of a spec. `told` holds the keys of `logs` that the user gave, which are not inferred."""
    if not label.strip():
        raise InputError("--label is empty. Give a column such as clicked, or a condition such as 'rating >= 4'.")
    try:
        logs = Logs.model_validate({"path": path_pattern(path)} | told)
    except ValidationError as error:
        problem = error.errors()[0]
        flag = "".join(f"--{key}: ".replace("_", "-") for key in problem["loc"][:1])
        raise InputError(f"{flag}{problem['msg'].removeprefix('Value error, ')}.") from None
    with progress.status("Sampling the logs"):
        sample_of = partial(take_sample, label=label, start_spark=partial(local_session, settings, 0))
        sample = sample_of(logs)
        if logs.path != absolute(path) and is_named_for_export(sample.logs):
            sample = sample_of(logs.model_copy(update={"path": absolute(path)}))
        sample = replace(sample, logs=sample.logs.model_copy(update={"timezone": zone_of(sample.logs)}))
        text = draft(sample)
    advice = f"Save it as feed.yaml, say. Then: freshrank run feed.yaml --day {day_to_run(sample)}"
    progress.print(advice)
    return f"# {advice}\n{text}"
