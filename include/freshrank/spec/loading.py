"""Reads a spec from YAML, and reports each mistake with its line."""

import difflib
import io
import json
import os
import re
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from freshrank.errors import InputError, error_summary
from freshrank.spec import Spec
from freshrank.spec.common import SPEC_BYTES, SPEC_VALUES
from freshrank.spec.logs import Table
from freshrank.storage.location import Remote, is_url

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
Location = Sequence[int | str]


def load_spec(path: Path, changes: Mapping[str, object] | None = None) -> Spec:
    """Load and validate the spec in this file, and make its paths absolute. `changes` has keys such as model.kind."""
    content = _read(path)
    try:
        tree = _changed(_parse(path, content), changes) if changes else _parsed_once(path, content)
        spec = Spec.model_validate(tree, strict=True)
    except (InputError, ValidationError) as error:
        # YAML takes this for a letter, so the error would be about something else.
        if odd := re.search(rb"(?m)^([^#\n]*[:,-])? *\xc2\xa0", content):
            line = content.count(b"\n", 0, odd.end()) + 1
            raise InputError(
                f"{path}:{line}: there is a non-breaking space, as from a web page. Type a plain one."
            ) from None
        problems = _explain(path, tree, error.errors()) if isinstance(error, ValidationError) else [str(error)]
        raise InputError("\n".join(problems)) from None
    joins = [join.model_copy(update={"path": _locate(join, path)}) for join in spec.logs.joins]
    tables = {name: table.model_copy(update={"path": _locate(table, path)}) for name, table in spec.logs.tables.items()}
    located = {"path": spec.logs.path and _locate(spec.logs, path), "joins": joins, "tables": tables}
    logs = spec.logs.model_copy(update=located)
    return spec.model_copy(update={"logs": logs})


def spec_text(path: Path, changes: Mapping[str, object]) -> str:
    """Return the file with these changes, and with its comments and its order."""
    yaml, text = YAML(), io.StringIO()
    yaml.width = SPEC_BYTES
    yaml.dump(_changed(_parse(path, _read(path)), changes), text)
    return text.getvalue()


def as_yaml(spec: Spec) -> str:
    """Write a spec that has been loaded, so that it loads as the same one anywhere."""
    YAML().dump(spec.model_dump(mode="json", exclude_unset=True), text := io.StringIO())
    return text.getvalue()


def parse_change(change: str) -> dict[str, object]:
    key, equals, value = change.partition("=")
    if not (equals and key.strip()):
        raise InputError(f"The change {change!r} is not KEY=VALUE. Write it as model.kind=dcn_v2, say.")
    try:
        return {key.strip(): YAML().load(value)}
    except YAMLError as error:
        raise InputError(f"The value in {change!r} is not valid YAML: {error_summary(error)}. Correct it.") from None


def json_schema() -> str:
    return json.dumps(Spec.model_json_schema(), indent=1) + "\n"


def did_you_mean(wrong: str, choices: Sequence[str]) -> str:
    near = difflib.get_close_matches(wrong, choices, n=1) or [c for c in choices if c.lower() == wrong.lower()]
    if near:
        return f"Did you mean {near[0]!r}?"
    return f"The choices are {', '.join(map(repr, choices[:30]))}{' and more' if len(choices) > 30 else ''}."


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(SPEC_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the spec {path}: {error.strerror}. Give the path of a YAML file.") from None
    if len(content) > SPEC_BYTES:
        raise InputError(f"{path} is over {SPEC_BYTES >> 10} KiB, too large for a spec. Give the YAML file.")
    return content


def _parse(path: Path, content: bytes) -> CommentedMap:
    try:
        tree = YAML().load(content)
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"{path}:{line}: not valid YAML: {error.problem}. "
            "Check the indentation, and put quotes around values that hold {, : or #."
        ) from None
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error_summary(error)}. A spec is YAML text in UTF-8.") from None
    if not isinstance(tree, CommentedMap):
        raise InputError(f"{path} is not a spec. It needs the keys name, logs, labels and features.")
    _require_small(path, tree)
    return tree


# Each factory of a DAG file loads every spec, and parsing is most of that time.
_parsed_once = lru_cache(maxsize=1024)(_parse)


def _changed(tree: CommentedMap, changes: Mapping[str, object]) -> CommentedMap:
    for key, value in changes.items():
        *sections, last = key.split(".")
        node = tree
        for section in sections:
            if not isinstance(node := node.setdefault(section, CommentedMap()), CommentedMap):
                raise InputError(f"{key} cannot be set, since {section} has no keys. Give all of {section} instead.")
        node[last] = value
    return tree


def _require_small(path: Path, tree: object) -> None:
    """Refuse a spec with too many values. With YAML's aliases, a few lines can stand for billions."""
    waiting, count = [tree], 0
    while waiting:
        node = waiting.pop()
        children = list(node.values() if isinstance(node, dict) else node if isinstance(node, list) else ())
        waiting += children
        count += len(children)
        if count > SPEC_VALUES:
            raise InputError(f"{path} stands for over {SPEC_VALUES:,} values. Use fewer aliases.")


def _explain(path: Path, tree: CommentedMap, problems: list[ErrorDetails]) -> list[str]:
    # A misspelt key also leaves the right one missing, which would be a second message for one mistake.
    misspelt_in = {problem["loc"][:-1] for problem in problems if problem["type"] == "extra_forbidden"}
    return [
        f"{path}:{_line(tree, problem['loc'])}: {_describe(problem)}"
        for problem in problems
        if not (problem["type"] == "missing" and problem["loc"][:-1] in misspelt_in)
        # A union complains once for each of its types.
        and not re.match(r"(int|float)$|(list|dict)\[", str([None, *problem["loc"]][-1]))
    ]


def _describe(problem: ErrorDetails) -> str:
    location = [part for part in problem["loc"] if not re.match(r"\[key\]|constrained-str$|(list|dict)\[", str(part))]
    name = ".".join(map(str, location))
    match problem["type"]:
        case "extra_forbidden":
            if len(location) == 1 and (section := name.partition(".")[0]) in Spec.model_fields:
                return f"unknown key {name!r}. Put {name.partition('.')[2]} on a line of its own under `{section}:`."
            homes = [key for key in Spec.model_fields if name in _schema_at([key]).get("properties", ())]
            if len(homes) == 1:
                return f"unknown key {name!r}. Indent it under `{homes[0]}:`."
            known = list(_schema_at(location[:-1]).get("properties", ()))
            return f"unknown key {name!r}. {did_you_mean(str(location[-1]), known)}"
        case "missing":
            return f"the key {name!r} is missing. {_hint(location)}".rstrip()
        case "value_error":
            return f"{name + ': ' if name else ''}{problem['ctx']['error']}."
        case "model_type" | "dict_type":
            wanted = "should be a mapping of keys to values"
        case "string_pattern_mismatch":
            wanted = "has the wrong form"
        case _:
            wanted = problem["msg"].removeprefix("Input ")
    value = problem["input"]
    shown = "" if isinstance(value, dict | list) else f" (got {value!r:.60})"
    return f"{name}: {wanted}{shown}. {_hint(location)}".rstrip()


def _hint(location: Location) -> str:
    return str(_schema_at(location).get("description") or _schema_at(location[:-1]).get("description", ""))


@cache
def _whole_schema() -> dict[str, Any]:
    return Spec.model_json_schema()


def _schema_at(location: Location) -> dict[str, Any]:
    root = _whole_schema()
    node = {key: value for key, value in root.items() if key != "description"}
    for part in location:
        by_pattern = next(iter(node.get("patternProperties", {}).values()), None)
        child = node.get("properties", {}).get(part) or node.get("items") or by_pattern
        child = child or node.get("additionalProperties") or {}
        node = root["$defs"][child["$ref"].rpartition("/")[2]] if "$ref" in child else child
    return node


def _line(tree: CommentedMap, location: Location) -> int:
    node: Any = tree
    line = 0
    for part in location:
        if not isinstance(node, CommentedMap | CommentedSeq) or part not in (node.lc.data or {}):
            break
        line, node = node.lc.data[part][0], node[part]
    return line + 1


def _locate(table: Table, spec_path: Path) -> str:
    def value(match: re.Match[str]) -> str:
        text = os.environ.get(match[1]) or match[2]
        if text is None:
            raise InputError(f"{spec_path}: the path {table.path!r} needs the variable {match[1]}. Set it.")
        return text

    path = _VARIABLE.sub(value, table.path)
    if is_url(path):
        try:
            return str(Remote.parse(path))
        except ValueError as error:
            raise InputError(f"{spec_path}: a path is a URL that freshrank cannot read; {error}.") from None
    return os.path.normpath(spec_path.resolve().parent / os.path.expanduser(path))  # noqa: PTH111
