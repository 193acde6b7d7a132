"""Publishing: a reader sees a file or folder whole, or not at all."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from freshrank.errors import PermanentError

FORMAT = 1


def digest(*parts: object) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:16]


def _aside(target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f".attempt-{uuid.uuid4().hex[:12]}-{target.name}")


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    """Yield a path to write, which then replaces `target` in one step."""
    attempt = _aside(target)
    try:
        yield attempt
        _flush(attempt)
        attempt.replace(target)
    finally:
        attempt.unlink(missing_ok=True)


def publish_folder(attempt: Path, target: Path) -> None:
    """If another attempt got there first, that one stands."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        attempt.rename(target)
    except OSError:
        if not target.is_dir():
            raise


@contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yield a folder to fill, which is then published as `target`."""
    attempt = _aside(target)
    attempt.mkdir()
    try:
        yield attempt
        for path in attempt.rglob("*"):
            if path.is_file():
                _flush(path)
        publish_folder(attempt, target)
    finally:
        shutil.rmtree(attempt, ignore_errors=True)


class Value(BaseModel):
    """An immutable part of a stored document."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class Document(Value):
    """A stored JSON file that names its format version."""

    format: int = FORMAT

    def write(self, path: Path) -> None:
        with staged_file(path) as attempt:
            attempt.write_text(self.model_dump_json(indent=1), encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
            if content["format"] > FORMAT:
                raise PermanentError(
                    f"{path} is in format {content['format']}, and this freshrank reads up to format {FORMAT}. "
                    "Upgrade freshrank."
                )
            return cls.model_validate(content)
        except FileNotFoundError:
            raise PermanentError(f"{path} is missing. Restore it, or run the day again from its start.") from None
        except (ValidationError, ValueError, KeyError, TypeError):
            raise PermanentError(f"{path} is damaged. Restore it, or delete it and run the day again.") from None

    @classmethod
    def read_if_present(cls, path: Path) -> Self | None:
        return cls.read(path) if path.exists() else None
