"""`freshrank init` samples the logs and drafts a spec for them."""

from functools import partial

from pydantic import ValidationError

from freshrank.errors import InputError
from freshrank.settings import Settings
from freshrank.spec.logs import Logs
from freshrank_jobs.cli.console import progress
from freshrank_jobs.local.spark_session import quiet_spark
from freshrank_jobs.onboarding.draft import day_to_run, draft
from freshrank_jobs.onboarding.paths import path_pattern
from freshrank_jobs.onboarding.sampling import take_sample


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
        sample = take_sample(logs, label, partial(quiet_spark, settings, 0))
        text = draft(sample)
    advice = f"Save it as feed.yaml, say. Then: freshrank run feed.yaml --day {day_to_run(sample)}"
    progress.print(advice)
    return f"# {advice}\n{text}"
