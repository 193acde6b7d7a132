"""Tells which copy of a joined table the servers had when a row was shown. Times are microseconds since 1970."""

from collections.abc import Sequence
from typing import NamedTuple

from freshrank.history.clock import NEVER
from freshrank.storage.documents import Value


class TableCopy(Value):
    path: str  # of its files; in the state, the name of its blob
    taken: int  # it knows nothing of later rows
    live: int  # when the schedule has the run or the refresh that carried it go live
    fingerprint: str = ""  # of the files that it was made from
    columns: list[str] = []


class Spell(NamedTuple):
    """The rows from `since` until the next spell are joined to one copy."""

    since: int
    copy: TableCopy

    @property
    def has_hindsight(self) -> bool:
        return self.copy.taken > self.since


def spells(copies: Sequence[TableCopy]) -> list[Spell]:
    """A row gets the newest copy that was live at its time.

    Where runs came later than their schedule, as in a backfill, no copy may be that old. The row then gets the one that
    would have been live, or else the oldest.
    """
    oldest, found = min(copies, key=lambda copy: (copy.live, -copy.taken)), list[Spell]()
    for time in sorted({NEVER, *(time for copy in copies for time in (copy.taken, copy.live))}):
        due = [copy for copy in copies if copy.live <= time]
        would_be = max(due, key=lambda copy: (copy.live, copy.taken), default=oldest)
        spell = Spell(time, max((c for c in due if c.taken <= time), key=lambda copy: copy.taken, default=would_be))
        if not found or (found[-1].copy, found[-1].has_hindsight) != (spell.copy, spell.has_hindsight):
            found.append(spell)
    return found
