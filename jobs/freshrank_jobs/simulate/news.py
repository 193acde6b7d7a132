"""Simulates a news site. Articles live for hours, and readers' interests keep changing."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from freshrank.periods import Period
from freshrank_jobs.simulate.draws import chunk_times, sigmoid, zipf

SECTIONS, TOPICS_A_SECTION, INTERESTS = 12, 4, 3
SHOWN_AT_ONCE = 10
MEAN_AGE_DAYS, DAILY_CHANGE = 0.3, 0.1

SPEC = """\
# Simulated news logs. p_click is the true probability, so it is not a feature.
name: {name}
logs:
  path: logs/dt={day}
  time: shown_at
  joins: [{path: articles.parquet, key: article_id}]
labels: {click: clicked}
group: request_id
features:
  categorical: [user_id, article_id, topic, section]
  counters:
    article_stats: {by: article_id, windows: [1h, 1d]}
    taste: {by: [user_id, section], windows: [7d]}
  sequences:
    recent: {by: user_id, of: topic, length: 50}
  refresh: 1h
"""


class News:
    """A day's rows depend on the seed, the number of rows a day and how many days have passed, and on nothing else."""

    def __init__(self, seed: int, rows: int, days: int) -> None:
        self._seed, self._rows = seed, rows
        self._users, self._articles_a_day = max(rows // 50, 20), max(rows // 300, 30)
        # The day before the first has articles too.
        count = (days + 1) * self._articles_a_day
        self._topics = self._random(0).integers(0, SECTIONS * TOPICS_A_SECTION, count)
        self._quality = self._random(4).normal(0, 0.9, count)

    def articles(self) -> pa.Table:
        topic, section = (
            np.char.add(name, numbers.astype(str))
            for name, numbers in (("topic", self._topics), ("section", self._topics // TOPICS_A_SECTION))
        )
        return pa.table({"article_id": np.arange(len(topic)), "topic": topic, "section": section})

    def day(self, number: int, day: Period) -> Iterator[pa.Table]:
        rng, interests, first = self._random(1, number), self._interests(number), 0
        keenness = self._random(2).normal(0, 0.4, self._users)
        for seconds, times in chunk_times(rng, day, self._rows):
            count = len(seconds)
            request = np.arange(count) // SHOWN_AT_ONCE
            user, asked_at = zipf(rng, self._users, request[-1] + 1, 0.6)[request], request * SHOWN_AT_ONCE
            age = np.minimum(rng.exponential(MEAN_AGE_DAYS, count), 1)
            article = ((number + 1 + seconds[asked_at] / 86_400 - age) * self._articles_a_day).astype(np.int64)
            topic = self._topics[article][:, None]
            liked, near = ((interests[user] // size == topic // size).any(1) for size in (1, TOPICS_A_SECTION))
            p_click = sigmoid(-3 + keenness[user] + self._quality[article] - age + near + 2.5 * liked)
            yield pa.table(
                {
                    "shown_at": times.take(asked_at),
                    "request_id": number * self._rows + first + request,
                    "user_id": user,
                    "article_id": article,
                    "clicked": rng.random(count) < p_click,
                    "p_click": p_click,
                }
            )
            first += count

    def _interests(self, days: int) -> NDArray[np.int64]:
        """Return each reader's topics, any of which may give way to another on any day."""
        rng, shape = self._random(3), (self._users, INTERESTS)
        topics = rng.integers(0, SECTIONS * TOPICS_A_SECTION, shape)
        for _ in range(days):
            others = rng.integers(0, SECTIONS * TOPICS_A_SECTION, shape)
            topics = np.where(rng.random(shape) < DAILY_CHANGE, others, topics)
        return topics

    def _random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, *stream])
