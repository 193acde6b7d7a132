"""Writes the text of a first spec from a sample of the logs."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from datetime import UTC, date, datetime, timedelta
from itertools import islice

from freshrank.errors import InputError
from freshrank.logs.source import Source
from freshrank.periods import shifted
from freshrank.spec.common import folded, mentioned
from freshrank.spec.logs import Logs
from freshrank_jobs.onboarding.keys import Keys, is_outcome
from freshrank_jobs.onboarding.roles import Role, role_of
from freshrank_jobs.onboarding.sample import Sample

SMALL_DAY, LARGE_DAY = 10_000, 20_000_000
_VAGUE_NAME = re.compile(
    r"((logs?|data(set)?|all|train(ing)?|test|valid(ation)?|dev|sample|part|raw|out(put)?|export|tmp|metadata|v|\d+)_?)*",
    re.IGNORECASE,
)
_CALENDAR = re.compile(r"y|yr|year|m|month|d|day|dt|ds|date|h|hr|hour|min|minute", re.IGNORECASE)
_YAML_WORDS = {"true", "false", "null", "yes", "no", "on", "off", "y", "n"}


def draft(sample: Sample) -> str:
    keys, label = Keys(sample, _roles(sample)), sample.label
    roles = {name: _in_context(name, role, keys) for name, role in keys.roles.items()}
    if not any(role.kind for role in roles.values()):
        reasons = "; ".join(f"{name}: {role.why_not}" for name, role in list(roles.items())[:10])
        raise InputError(f"No column of {sample.file} can be a feature ({reasons or 'there are no others'}). Log some.")
    label_name = _plain(label) if folded(label) in map(folded, sample.columns) else ""
    lines = [
        f"# Drafted from {len(sample.labels):,} rows, in {sample.labels.mean():.2%} of which the label is true.",
        f"name: {_name(sample.logs.path)}  # of the DAG and the served model; change it before the first run",
        *_logs(sample, roles),
        "labels:",
        f"  {_yaml(label_name or 'label')}: {_yaml(label)}",
        *([f"group: {_yaml(keys.user)}  # for per-user AUC, and to recognise copies of a row"] if keys.user else []),
        *([f"request: {_yaml(keys.request)}"] if keys.request else []),
        *(["gate: {metric: request_auc}  # compares the candidates of one request"] * keys.can_judge_within_requests),
        *_features(roles, keys.positions),
        *_history(sample, roles, keys),
        *_volume(sample),
    ]
    return "\n".join(lines)


def day_to_run(sample: Sample) -> str:
    """Return what follows `--day`: the newest period that is complete, if one of the last three is."""
    if not sample.last_day:
        return (date.today() - timedelta(days=1)).isoformat()
    days = (shifted(sample.last_day, -back) for back in range(min(sample.days, 3)))
    source = Source(sample.logs)
    complete = (day for day in days if not source.shortfall(day, datetime.now(UTC), by_hand=True))
    return next(complete, f"{sample.last_day} --partial")


def _roles(sample: Sample) -> dict[str, Role]:
    used, roles = set(mentioned([sample.label])), {}
    for name, values in sample.columns.items():
        if name in used or name == sample.logs.time:
            continue
        if name in sample.in_path and _CALENDAR.fullmatch(name):
            roles[name] = Role(None, "it only says in which period's folder a row is")
        elif values is not None:
            roles[name] = role_of(name, values, sample.labels, name in sample.quoted)
        elif not any(other.startswith(f"{name}.") for other in sample.columns):
            roles[name] = Role(None, "it is neither a value nor a list of values")
    return roles


def _in_context(name: str, role: Role, keys: Keys) -> Role:
    """Correct a role by what the other columns show."""
    if role.kind and keys.names_a_visit(name):
        return Role(None, "it names an event, a request or a visit, and tomorrow's will be new")
    if role.kind and is_outcome(name, keys):
        return Role(None, "it seems to be written after the item is shown")
    return Role("categorical") if role.guessed and name in (keys.user, keys.item, *keys.positions) else role


def _name(path: str) -> str:
    steps = filter(None, (re.sub(r"\w*=?(\{\w+\}|\*$)", "", step) for step in reversed(path.split("/"))))
    names = [step.partition(".")[0] for step in islice(steps, 3)]
    return _yaml(next((name for name in map(_plain, names) if not _VAGUE_NAME.fullmatch(name)), "feed"))


def _plain(text: str) -> str:
    """Reduce text to a valid name for a pipeline or a label. Return an empty string if that is impossible."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:64]
    return name if name[:1].isalpha() else ""


def _logs(sample: Sample, roles: Mapping[str, Role]) -> Iterator[str]:
    logs: Logs = sample.logs
    yield "logs:"
    untimed = "  # no time was found (see --time), so it is the day that is run"
    yield f"  path: {_yaml(logs.path)}" + ("" if logs.time or logs.in_day_files else untimed)
    for key in ("format", "delimiter", "columns", "time", "time_format"):
        if value := getattr(logs, key):
            yield _wrapped(key, value) if isinstance(value, list) else f"  {key}: {_yaml(value)}"
    if logs.timezone != "UTC":
        yield f"  timezone: {logs.timezone}  # a guess: the files are cut by its clock; correct it if yours differs"
    if logs.id:
        yield f"  id: {_yaml(logs.id)}  # rows that share it count once"
    if logs.encoding:
        yield f"  encoding: {_yaml(logs.encoding)}  # a guess: see that the text in `freshrank check` reads well"
    if logs.expand:
        lists = logs.expand.model_dump(exclude_defaults=True)
        keys = ", ".join(f"{key}: {_yaml(value)}" for key, value in lists.items())
        yield f"  expand: {{{keys}}}  # a row for each item shown, with item, position and clicked"
    commas = [(name, role.comma) for name, role in roles.items() if role.comma]
    marks = [logs.decimal, *(_decimal_mark(text) for _, text in commas)]
    if mark := next(filter(None, marks), "," if commas and logs.delimiter == ";" else None):
        yield f"  decimal: {_yaml(mark)}"
    elif commas:
        raise InputError(
            f"In {sample.file}, the column {commas[0][0]!r} has numbers such as {commas[0][1]!r}, whose comma may be "
            "a decimal mark or may group thousands. Give the decimal mark: --decimal , or --decimal ."
        )


def _decimal_mark(number: str) -> str | None:
    if "." in number:
        return number[max(number.rfind("."), number.rfind(","))]
    return "." if number.count(",") > 1 else None if re.fullmatch(r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*", number) else ","


def _features(roles: Mapping[str, Role], positions: Mapping[str, int]) -> Iterator[str]:
    yield "features:"
    for kind in ("categorical", "numeric"):
        if names := [name for name, role in roles.items() if role.kind == kind]:
            yield _wrapped(kind, names)
    for kind in ("multi", "vectors"):
        if options := {name: role.options for name, role in roles.items() if role.kind == kind}:
            yield f"  {kind}:"
            yield from (f"    {_yaml(name)}: {json.dumps(options[name])}" for name in options)
    if guessed := [_yaml(name) for name, role in roles.items() if role.guessed]:
        yield from _comment(f"Check these guesses; an id is categorical, a quantity numeric: {', '.join(guessed)}")
    if 0 < len(positions) < sum(bool(role.kind) for role in roles.values()):
        assumed = ", ".join(f"{_yaml(name)}: {top}" for name, top in positions.items())
        yield f"  training_only: {{{assumed}}}  # settled only after the items are scored, so callers do not send it"
    reasons = dict.fromkeys(role.why_not for role in roles.values() if not role.kind)
    for reason in reasons:
        names = [_yaml(name) for name, role in roles.items() if role.why_not == reason]
        yield from _comment(f"Left out, because {reason}: {', '.join(names)}")


def _history(sample: Sample, roles: Mapping[str, Role], keys: Keys) -> Iterator[str]:
    user, item = (_yaml(name) if name and roles[name].kind else None for name in (keys.user, keys.item))
    names = {"item_stats", "user_stats", "recent_items"}
    if not (item and (user or keys.has_requests) and sample.logs.time and names.isdisjoint(roles)):
        return
    yield "  counters:  # computed from earlier rows, and looked up inside the served model"
    yield f"    item_stats: {{by: {item}, windows: [1d, 7d, 30d]}}"
    if user:
        yield f"    user_stats: {{by: {user}, windows: [7d, 30d]}}"
        yield "  sequences:"
        yield f"    recent_items: {{by: {user}, of: {item}, length: 20}}"
    if not sample.logs.hourly:
        yield "  # refresh: 1h  # if logs arrive all day; where items live for hours, add a window of 1h too"


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text, 116, initial_indent="  # ", subsequent_indent="  #   ", break_on_hyphens=False)


def _volume(sample: Sample) -> Iterator[str]:
    rows, period = sample.rows_a_day, "an hour" if sample.logs.hourly else "a day"
    about = f"# About {float(f'{rows:.2g}'):,.0f} rows {period}"
    if rows < SMALL_DAY and sample.days > 1:
        yield f"{about}: too few to forget any, or to judge a model on one period's."
        yield "train: {history: all}"
        yield f"holdout: {{min_rows: {int(min(max(round(rows * sample.days / 20, -3), 1000), 5000))}}}"
    elif rows > LARGE_DAY:
        yield f"{about}: two days are enough to start from, and two million rows to judge on."
        yield "train: {history: 2d}"
        yield f"holdout: {{fraction: {max(round(2e6 / rows, 3), 0.001)}}}"
    else:
        yield f"{about}, which the default history and holdout suit."


def _wrapped(key: str, names: list[str]) -> str:
    lines = [f"  {key}: ["]
    for at, name in enumerate(map(_yaml, names)):
        if at and len(lines[-1]) + len(name) > 114:
            lines[-1] = lines[-1].rstrip()
            lines.append("    ")
        lines[-1] += f"{name}, "
    return "\n".join(lines).removesuffix(", ") + "]"


def _yaml(text: str) -> str:
    """Write text as a YAML scalar: bare where that is always safe, and otherwise quoted and escaped."""
    if re.fullmatch(r"[A-Za-z_/][\w/.=-]*", text, re.ASCII) and text.lower() not in _YAML_WORDS:
        return text
    escaped = (c if c.isprintable() else "\\t" if c == "\t" else f"\\U{ord(c):08x}" for c in text.replace("\\", "\\\\"))
    return '"' + "".join(escaped).replace('"', '\\"') + '"'
