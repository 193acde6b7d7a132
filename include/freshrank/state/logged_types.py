"""Keeps the types in which the logs store a model's inputs, from extraction until a model is exported."""

from collections.abc import Iterable

import pyarrow as pa

from freshrank.logs.ids import type_name
from freshrank.logs.input_files import extraction_settings
from freshrank.logs.parts import Part
from freshrank.records.interface import LoggedTypes
from freshrank.spec import Spec
from freshrank.spec.features import REQUEST_TIME
from freshrank.state.workspace import Workspace


def record_types(workspace: Workspace, spec: Spec, parts: Iterable[Part]) -> None:
    """`parts` are those of the logs, the newest day's first, and then those of the joined tables."""
    logs, stored = spec.logs, dict[str, pa.DataType]()
    for part in parts:
        for name, source in part.sources.items():
            if name not in stored and name not in logs.derive and source.type != pa.null():
                stored[name] = source.renamed if source.renamed and not source.steps else source.type
    sources = {name: name for name in (*spec.features.columns, *(key for join in logs.joins for key in join.keys))}
    sources |= {spec.group: spec.group} if spec.group else {}
    sources |= {"item": logs.expand.shown} if logs.expand else {}
    sources |= {name: sources[each.of] for name, each in spec.features.sequences.items() if each.by}
    sources |= {REQUEST_TIME: logs.time} if logs.time and spec.features.time else {}
    names = {column: type_name(stored[source], logs.timezone) for column, source in sources.items() if source in stored}
    types = {column: name for column, name in names.items() if name}
    workspace.documents.put(extraction_settings(spec), LoggedTypes.of(spec, types))


def logged_types(workspace: Workspace, spec: Spec) -> LoggedTypes:
    return workspace.documents.get(LoggedTypes, extraction_settings(spec)) or LoggedTypes.of(spec, {})
