"""Stores unusable rows with their reasons, and refuses a day that has too many."""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from freshrank.data_checks import Profile, findings
from freshrank.errors import InputError
from freshrank.labels import UNKNOWN_LABEL
from freshrank.logs.input_files import InputFiles
from freshrank.logs.rejections import Reason, by_message
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank.storage.files import staged_file
from freshrank.storage.location import Location, filling
from freshrank_jobs.context import Context
from freshrank_jobs.extract.survey import KEPT_REJECTS, DaySurvey, Reject, Surveys

log = logging.getLogger("freshrank")
# Past these, the spec does not fit the logs. Fewer rejected rows are for the data checks, which see no undated ones.
MAX_REJECTED_SHARE, MAX_UNDATED_SHARE = 0.5, 0.1
# Fewer ids than this that seem to have lost digits are strays, and not a column that went through floats.
MAX_LOST_SHARE = 1e-4
# A label that is never false may be so by chance, unless it is true this often.
FEWEST_TRUE = 10


def require_usable(context: Context, input_files: InputFiles, surveys: Surveys, all_rows: int | None) -> None:
    spec, day, listing = context.spec, context.day, input_files.logs[context.day]
    dated = {period: survey for period, survey in surveys.items() if period}
    newest_first = sorted((d for d in surveys if (d or day) <= day), key=lambda d: d or day, reverse=True)
    if aside := [reject for period in newest_first for reject in surveys[period].rejects][:KEPT_REJECTS]:
        folder, name = context.workspace.rejected, f"{input_files.dataset_name}.jsonl"
        _keep(aside, folder, name)
        log.warning("Unusable rows are kept, with their reasons, in %s", folder / name)
    undated, total = surveys.get(None, DaySurvey()), all_rows or sum(survey.rows for survey in surveys.values())
    require_fit(undated, total, MAX_UNDATED_SHARE, f"rows of {listing.path}")
    if day not in dated:
        remedy = "It is empty"
        if dated and not spec.logs.by_day:
            span = f"{min(dated)} to {max(dated)}"
            remedy = f"Its rows run from {span}; pick a day that has some, or set logs.time_format"
        raise InputError(f"There are no logs for {day} in {listing.path}. {remedy}.")
    today = dated[day]
    if not today.rows:
        raise InputError(f"logs.where keeps none of the {today.filtered:,} rows of {day}. It names the rows to keep.")
    if not today.kept and today.duplicates:
        raise InputError(
            f"All {today.duplicates:,} usable rows of {day} are copies of an earlier period's. Deliver its own logs, "
            "or `freshrank exclude` the period that has them by mistake."
        )
    require_fit(today, today.rows, MAX_REJECTED_SHARE, f"rows of {day}")
    require_plain_labels(spec, today, f"rows of {day}")
    _require_unbiased(spec, undated, dated.values(), f"The rows of {listing.path} that have no time")


def example(reject: Reject) -> str:
    """Quote the unusable value if the reason concerns one column, and otherwise the whole row."""
    name = reject.rejection.column
    if reject.rejection.reason is not Reason.BAD_LABEL:
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            return f"{reject.file} has {json.loads(reject.row)[name]!r:.100} in {name}"
    return f"{reject.file} has {reject.row!r:.200}"


def _keep(rejects: list[Reject], folder: Location, name: str) -> None:
    lines = ({"day": r.day, "reason": str(r.rejection), "file": r.file, "row": r.row} for r in rejects)
    with filling(folder) as local, staged_file(local / name) as attempt:
        attempt.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")


def require_fit(survey: DaySurvey, total: int, most: float, what: str) -> None:
    """Refuse the rows if too many are unusable, if a number could be read in two ways, or if ids have lost digits."""
    rejected = survey.rejected.total()
    grave = [
        reason
        for reason, rows in survey.rejected.items()
        if (reason.reason is Reason.AMBIGUOUS_COMMA and most < 1)
        or (reason.reason is Reason.LOST_DIGITS and rows > MAX_LOST_SHARE * total)
    ]
    if rejected <= most * total and not grave:
        return
    reasons = "; ".join(f"{reason} in {rows:,}" for reason, rows in survey.rejected.most_common(3))
    worst = (grave or [survey.rejected.most_common(1)[0][0]])[0]
    instance = next((f" For example, {example(row)}." for row in survey.rejects if row.rejection == worst), "")
    share = f", which is over {most:.0%}" if rejected > most * total else ""
    raise InputError(f"{rejected:,} of the {total:,} {what} are unusable{share}: {reasons}.{instance} {worst.remedy}.")


def require_plain_labels(spec: Spec, survey: DaySurvey, what: str) -> None:
    for name, source in spec.labels.items():
        if {(name, 0), (name, -1)} <= survey.negatives:
            raise InputError(
                f"The label {name} is 0 in some {what} and -1 in others, so -1 may mean unknown. "
                f"Make the label `{source} > 0`, or drop those rows with logs.where."
            )
        false, true, null = (survey.outcomes[None, name, value] for value in (0, 1, UNKNOWN_LABEL))
        if null and true >= FEWEST_TRUE and not false:
            raise InputError(
                f"The label {name} is true or null in the {what}, and never false. A null means unknown. If it means "
                f"false here, make the label `coalesce(boolean({source}), false)`."
            )


def profile_of(spec: Spec, survey: DaySurvey) -> Profile:
    """Return what the checks that need no recent days see of these rows."""
    labels = survey.labels(spec, None)
    return Profile(
        rows=survey.kept,
        rejected=by_message(survey.rejected),
        rates={name: true / known for name, (true, known) in labels.items()},
        rejected_labels=survey.rejected_labels(spec),
        suspected_copies=survey.suspected_copies,
    )


def _require_unbiased(spec: Spec, undated: DaySurvey, days: Iterable[DaySurvey], what: str) -> None:
    """Refuse a log whose rows without a day differ in their labels from the others. No data check sees those."""
    together = replace(undated, outcomes=undated.outcomes.copy())
    for survey in days if undated.rejected else ():
        together.kept += survey.kept
        together.outcomes.update({entry: rows for entry, rows in survey.outcomes.items() if entry[0] is None})
    for finding in findings(profile_of(spec, together), [], spec.checks.ignore):
        if finding.check == "biased" and not finding.passed:
            raise InputError(f"{what} would bias the model: {finding.detail}.")


def empty_columns(spec: Spec, survey: DaySurvey) -> Iterator[str]:
    """Say which features and labels have no value in any kept row."""
    if empty := [name for name, column in Schema.of(spec).inputs.items() if column not in survey.filled]:
        yield f"No row has a value for {', '.join(empty)}. Check the logs, and the joins or expressions."
    for name in (name for name in spec.labels if name not in survey.labels(spec, None)):
        yield f"The label {name} is null in every row, so nothing can be learnt of it."
