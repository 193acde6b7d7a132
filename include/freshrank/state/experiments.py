"""Describes a comparison or a search. It lives in a folder of its own, which holds its work until it has ended."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from freshrank.errors import InputError
from freshrank.logs.source import Source
from freshrank.periods import Period, periods_between, shifted
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.spec.loading import load_spec, parse_change
from freshrank.storage.documents import Document, digest

DESCRIPTION = "experiment.json"
AS_GIVEN = "your spec"


def experiments_folder(settings: Settings, pipeline: str) -> Path:
    return settings.storage / ".experiments" / pipeline


class Experiment(Document):
    file: Path  # of the first variant
    variants: dict[str, Spec]  # the others are compared with the first
    days: list[Period]
    trials: int = 0  # of a search; a comparison has none

    @classmethod
    def comparison(cls, files: Sequence[Path], changes: Sequence[str], first: str, last: str) -> Self:
        is_unique = len({file.stem for file in files}) == len(files)
        variants = {file.stem if is_unique else str(file): load_spec(file) for file in files}
        for change in changes:
            try:
                variants[change] = load_spec(files[0], parse_change(change))
            except InputError as error:
                raise InputError(f"With {change}: {error}") from None
        reference, *others = variants.values()
        if not others:
            raise InputError("There is nothing to compare with. Give a second spec, or a change as KEY=VALUE.")
        for name, spec in variants.items():
            if spec.logs.timing != reference.logs.timing:
                raise InputError(
                    f"{name} has other time settings or another query, and so other rows. Keep them alike."
                )
            if spec.logs.sql and spec.labels != reference.labels:
                raise InputError(f"{name} has other labels, by which a query's rows are matched. Keep them alike.")
        return cls(file=files[0].resolve(), variants=variants, days=periods_between(first, last, reference.logs.hourly))

    @classmethod
    def search(cls, file: Path, trials: int, first: str, last: str) -> Self:
        spec = load_spec(file)
        if len(days := periods_between(first, last, spec.logs.hourly)) < 2:
            raise InputError("A search is judged on later days than it tries. Give two days or more.")
        return cls(file=file.resolve(), variants={AS_GIVEN: spec}, days=days, trials=trials)

    @property
    def spec(self) -> Spec:
        return next(iter(self.variants.values()))

    @property
    def replays(self) -> int:
        """Count the replays that can run side by side."""
        return self.trials or len(self.variants)

    @property
    def judged_days(self) -> list[Period]:
        return self.days[-math.ceil(len(self.days) / 3) :] if self.trials else self.days

    @property
    def searched_days(self) -> list[Period]:
        return self.days[: -len(self.judged_days)]

    def folder(self, settings: Settings) -> Path:
        """Name the folder after the work, so that the same command goes on where it was stopped."""
        work = digest([(name, spec.model_dump()) for name, spec in self.variants.items()], self.days, bool(self.trials))
        return experiments_folder(settings, self.spec.name) / work

    def require_logs(self) -> None:
        source, before = Source(self.spec.logs), shifted(self.days[0], -1)
        if (periods := source.periods()) and before < periods[0]:
            raise InputError(
                f"A replay starts with a run for the day before the first, and the logs begin on {periods[0]}. "
                f"Start from {shifted(periods[0], 1)} or later."
            )
        source.require(self.days[-1])

    def begin(self, settings: Settings) -> Path:
        self.write((folder := self.folder(settings)) / DESCRIPTION)
        return folder
