"""Stored JSON documents. Each kind has a format version of its own, and upgrades its older formats when it is read."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from freshrank.errors import DamagedError, NewerFormatError
from freshrank.storage.files import staged_file
from freshrank.storage.location import Location

Json = dict[str, Any]


def digest(*parts: object) -> str:
    """Return a short, stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:16]


def renamed(content: Json, names: Mapping[str, str]) -> Json:
    """Return `content` with its keys changed from old names to new ones, in the same order."""
    return {names.get(key, key): value for key, value in content.items()}


class Value(BaseModel):
    """An immutable part of a stored document."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class Document(Value):
    """A value that is stored as JSON, in the database or in a file.

    A new field with a default needs no new format. For any other change, raise the default of `format` in that one
    class, and convert the older content in its `upgrade`.
    """

    # The name under which the database stores this kind of document.
    KIND: ClassVar[str]
    # The dotted paths of fields that have an entry for each period. The database stores their unchanged parts once.
    BY_PERIOD: ClassVar[tuple[str, ...]] = ()

    format: int = 1

    @classmethod
    def upgrade(cls, content: Json) -> Json:
        """Convert content from the format that it states to the next one."""
        raise NotImplementedError

    @classmethod
    def parse(cls, text: str | bytes, where: object, expand: Callable[[Json], Json] = lambda same: same) -> Self:
        """Read a document in this or any older format. `where` names it in errors."""
        current = cls.model_fields["format"].default
        try:
            content = json.loads(text)
            if content["format"] > current:
                raise NewerFormatError(
                    f"{where} is in format {content['format']}, and this freshrank reads up to format {current}. "
                    "Upgrade freshrank."
                )
            content = expand(content)
            while content["format"] < current:
                content = cls.upgrade(content) | {"format": content["format"] + 1}
            return cls.model_validate(content)
        except (ValueError, KeyError, TypeError, NotImplementedError):
            raise DamagedError(f"{where} is damaged. Restore it from a backup.") from None

    def write(self, path: Path) -> None:
        with staged_file(path) as attempt:
            attempt.write_text(self.model_dump_json(indent=1), encoding="utf-8")

    @classmethod
    def read(cls, path: Location) -> Self:
        try:
            return cls.parse(path.read_bytes(), path)
        except FileNotFoundError:
            raise DamagedError(f"{path} is missing. Restore it from a backup.") from None

    @classmethod
    def read_if_present(cls, path: Path) -> Self | None:
        return cls.read(path) if path.exists() else None
