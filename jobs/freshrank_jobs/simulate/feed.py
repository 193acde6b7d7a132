"""Simulates a social feed, with heavy-tailed users and posts, new posts each day, and tastes that drift."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from freshrank.periods import Period
from freshrank_jobs.simulate.draws import chunk_times, sigmoid, zipf

TOPICS = np.array(["markets", "tech", "sport", "food", "travel", "music", "science", "games", "film", "pets"])
DEVICES = np.array(["ios", "android", "web"])
TAGS = 300
TASTES = 4
POST_LIFE_DAYS = 5
DAILY_PERSISTENCE = 0.97

SPEC = """\
# Simulated feed logs. p_click and p_like are the true probabilities, so they are not features.
name: {name}
logs:
  path: logs/dt={day}
  time: shown_at
  joins: [{path: posts.parquet, key: post_id}]
labels:
  click: clicked
  like: likes > 0
group: user_id
segments: [device]
features:
  categorical: [user_id, post_id, author_id, topic, device]
  numeric: [age_minutes, followers]
  multi: {tags: {}}
  crosses: [[user_id, topic]]
"""


class Feed:
    """A day's rows depend on the seed, the number of rows a day and how many days have passed, and on nothing else."""

    def __init__(self, seed: int, rows: int, days: int) -> None:
        self._seed, self._rows = seed, rows
        self._users, self._authors, self._posts_a_day = max(rows // 25, 20), max(rows // 250, 10), max(rows // 100, 10)
        rng = self._random(0)
        self._followers = np.floor(np.exp(rng.normal(6, 2, self._authors)))
        self._author_skill = rng.normal(0, 0.4, self._authors) + 0.08 * (np.log1p(self._followers) - 6)
        self._topic_style = rng.normal(0, 1, (len(TOPICS), TASTES)) / np.sqrt(TASTES)
        self._device_topic = rng.normal(0, 0.5, (len(DEVICES), len(TOPICS)))
        self._ageing = rng.uniform(0, 0.5, len(TOPICS))
        self._liking = rng.normal(0, 0.7, self._users)
        daily = [self._new_posts(day) for day in range(days + POST_LIFE_DAYS - 1)]
        self._posts = {name: np.concatenate([posts[name] for posts in daily]) for name in daily[0]}

    def posts(self) -> pa.Table:
        posts = self._posts
        present = posts["tags"] >= 0
        offsets = np.concatenate([[0], np.cumsum(present.sum(1))])
        return pa.table(
            {
                "post_id": np.arange(len(posts["topic"])),
                "author_id": posts["author"],
                "followers": self._followers[posts["author"]],
                "topic": TOPICS[posts["topic"]],
                "tags": pa.ListArray.from_arrays(offsets, np.char.add("tag", posts["tags"][present].astype(str))),
            }
        )

    def day(self, number: int, day: Period) -> Iterator[pa.Table]:
        users = self._drifted(1, number, (self._users, 1 + TASTES))
        # The last entry is for "no tag".
        trends = np.append(0.35 * self._drifted(2, number, (TAGS,)), 0)
        rng, posts = self._random(3, number), self._posts
        for seconds, shown_at in chunk_times(rng, day, self._rows):
            count = len(seconds)
            user = zipf(rng, self._users, count, 0.8)
            age_days = np.minimum(rng.geometric(0.5, count) - 1, POST_LIFE_DAYS - 1)
            posted_on = number + POST_LIFE_DAYS - 1 - age_days
            post = posted_on * self._posts_a_day + zipf(rng, self._posts_a_day, count, 0.9)
            device = np.where(rng.random(count) < 0.8, user, rng.integers(0, len(DEVICES), count)) % len(DEVICES)
            minutes = age_days * 1440 + seconds / 60
            topic = posts["topic"][post]
            appeal = posts["quality"][post] + self._author_skill[posts["author"][post]]
            match = (users[user, 1:] * self._topic_style[topic]).sum(1)
            interactions = match + self._device_topic[device, topic] - self._ageing[topic] * (np.log1p(minutes) - 7)
            p_click = sigmoid(-2.4 + 0.6 * users[user, 0] + appeal + trends[posts["tags"][post]].sum(1) + interactions)
            p_like_if_clicked = sigmoid(-1.8 + self._liking[user] + 0.7 * appeal)
            clicked = rng.random(count) < p_click
            yield pa.table(
                {
                    "shown_at": shown_at,
                    "user_id": user,
                    "post_id": post,
                    "device": DEVICES[device],
                    "age_minutes": minutes.round(1),
                    "clicked": clicked,
                    "likes": (clicked & (rng.random(count) < p_like_if_clicked)).astype(np.int32),
                    "p_click": p_click,
                    "p_like": p_click * p_like_if_clicked,
                }
            )

    def _new_posts(self, day: int) -> dict[str, NDArray[Any]]:
        rng, count = self._random(4, day), self._posts_a_day
        tags = zipf(rng, TAGS, count * 3, 0.9).reshape(count, 3)
        return {
            "author": zipf(rng, self._authors, count, 0.7),
            "topic": rng.integers(0, len(TOPICS), count),
            "quality": rng.normal(0, 0.5, count),
            "tags": np.where(rng.random((count, 3)) < 0.6, tags, -1),
        }

    def _drifted(self, stream: int, days: int, shape: tuple[int, ...]) -> NDArray[np.float64]:
        """Draw standard normal values that become a little less correlated with the first day's each day."""
        rng = self._random(stream)
        values = rng.normal(size=shape)
        for _ in range(days):
            values = DAILY_PERSISTENCE * values + np.sqrt(1 - DAILY_PERSISTENCE**2) * rng.normal(size=shape)
        return values

    def _random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, *stream])
