"""Simulates logs. Each row carries its true probabilities, so the best possible AUC is known."""

from enum import StrEnum


class Workload(StrEnum):
    FEED = "feed"
    NEWS = "news"
    REFERENCE = "reference"
