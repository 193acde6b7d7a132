"""Writes the parts of the joined tables that an export carries."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from freshrank.features.remembered import NOBODY, keys_by
from freshrank.history.bundle import KEY_BYTES, TABLES, JoinedTables, bytes_in_a_server, value_column
from freshrank.history.events import IDS, KEY, integers
from freshrank.history.files import CONTENTS, Contents, write_range
from freshrank.logs.faults import whole
from freshrank.records.conversion import logged_column, with_text_ids
from freshrank.records.signatures import JoinedTable, Signatures
from freshrank.spec.logs import Logs


class TooLargeError(Exception):
    pass


@dataclass
class TablesWriter:
    logs: Logs
    signatures: Signatures
    most_gb: float
    sizes: dict[str, int] = field(default_factory=dict)  # the bytes in a server of what has been read

    def write(self, folder: Path, tables: Iterable[tuple[JoinedTable, Iterable[pa.Table], pa.Table]]) -> None:
        """Each table comes with its rows, and with the one row for the keys that it lacks."""
        written, counts = list[JoinedTable](), dict[str, int]()
        for table, pieces, default in tables:
            keyed = (rows.filter(integers(rows, KEY) != NOBODY) for rows in (self._converted(table, p) for p in pieces))
            measured = (self._measured(table, rows) for rows in chain(keyed, [self._converted(table, default)]))
            rows = pa.concat_tables(measured, promote_options="permissive")
            write_range(rows.take(np.argsort(integers(rows, KEY))), folder, str(table.join), 0)
            written.append(table)
            counts[str(table.join)] = len(rows)
        JoinedTables(tables=written, sizes=list(self.sizes.values())).write(folder / TABLES)
        Contents(ranges=1, since=0, until=0, rows=counts, keys=counts).write(folder / CONTENTS)

    def _converted(self, table: JoinedTable, rows: pa.Table) -> pa.Table:
        """A value that extraction would reject a row for is missing here."""
        join, features = self.logs.joins[table.join], self.signatures.features
        logged = {
            name: logged_column(rows, name, self.logs, join.path) for name in (*join.keys.values(), *table.columns)
        }
        ids = [logged[name].as_ids()[0].cast(pa.string()) for name in join.keys.values()]
        keys = keys_by(table.keys, dict(zip(table.keys, ids, strict=True)))
        values = pa.table({value_column(name): features[name].from_logs(logged[name])[0] for name in table.columns})
        keyed = with_text_ids(values).append_column(KEY, pa.array(keys))
        return keyed.append_column(IDS, pa.StructArray.from_arrays(ids, table.keys))

    def _measured(self, table: JoinedTable, rows: pa.Table) -> pa.Table:
        title, features = ", ".join(table.columns), self.signatures.features
        size = sum(bytes_in_a_server(features[name], whole(rows[value_column(name)])) for name in table.columns)
        self.sizes[title] = self.sizes.get(title, 0) + KEY_BYTES * len(rows) + size
        if sum(self.sizes.values()) > self.most_gb * 1e9:
            raise TooLargeError
        return rows
