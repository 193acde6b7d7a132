"""Logs of five quite different shapes, in each of which some items are clicked more."""

import gzip
import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ROWS, DAYS = 6000, ["2026-03-12", "2026-03-13"]
WORDS = ["the", "best", "new", "way", "to", "cook", "a", "film", "you", "never", "saw", "today"]


@dataclass
class Stranger:
    """What `init` is given, and what it should find."""

    path: str
    label: str
    logs: dict
    features: dict
    left_out: dict
    rejected: int = 0


def _day(day):
    rng = np.random.default_rng(int(day[-2:]))
    item, start = rng.integers(0, 60, ROWS), datetime.fromisoformat(day).replace(tzinfo=UTC)
    clicked = rng.random(ROWS) < np.where(item * 7 % 5 < 2, 0.5, 0.08)
    times = [start + timedelta(seconds=int(second)) for second in np.sort(rng.integers(0, 86400, ROWS))]
    return rng, item, clicked, times


def _lines(columns, separator, header=True):
    rows = [list(columns)] * header + list(zip(*columns.values(), strict=True))
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def warehouse(folder):
    for day in DAYS:
        rng, item, clicked, times = _day(day)
        columns = {
            "request": np.arange(ROWS) + int(day[-2:]) * ROWS,
            "user_id": rng.integers(0, 400, ROWS) + 2**60,
            "a": item,
            "b": rng.geometric(0.02, ROWS),
            "topics": [rng.choice(WORDS, size).tolist() for size in rng.integers(0, 4, ROWS)],
            "image": rng.normal(size=(ROWS, 3)).tolist(),
            "app": ["feed"] * ROWS,
            "dwell": pa.array(rng.random(ROWS), mask=~clicked),
            "shown_at": times,
            "clicked": clicked,
        }
        (folder / f"dt={day}").mkdir()
        pq.write_table(pa.table(columns), folder / f"dt={day}/part-0.zstd.parquet", compression="zstd")
    features = {"categorical": ["user_id", "a"], "numeric": ["b"], "multi": {"topics": {}}, "vectors": {"image": 3}}
    left_out = {"request": "row's id", "app": "always the same", "dwell": "only where the label is true"}
    return Stranger(str(folder), "clicked", {"path": f"{folder}/dt={{day}}", "time": "shown_at"}, features, left_out)


def spreadsheet(folder):
    text = "Bericht März\n\n"
    for day in DAYS:
        rng, item, clicked, times = _day(day)
        columns = {
            "Zeit": [f"{at:%d.%m.%Y %H:%M}" for at in times],
            "Artikel-Nr.": [f"{number:05}" for number in item],
            "Größe": rng.choice(["klein", "groß"], ROWS),
            "Preis netto": [f"{price:.2f}".replace(".", ",") for price in rng.lognormal(2, 1, ROWS)],
            "Titel": [" ".join(words) for words in rng.choice(WORDS, (ROWS, 7))],
            "Gekauft": np.where(clicked, "yes", "no"),
        }
        text += _lines(columns, ";", header=day == DAYS[0])
    (file := folder / "export.csv").write_text(text + "Ende des Berichts\n", encoding="latin-1", newline="\r\n")
    logs = {"path": str(file), "delimiter": ";", "time": "Zeit", "time_format": "d.M.yyyy H:mm", "decimal": ","}
    features = {"categorical": ["Artikel-Nr.", "Größe"], "numeric": ["Preis netto"]}
    return Stranger(str(file), "Gekauft", logs, features, {"Titel": "free text"}, rejected=1)


def events(folder):
    for day in DAYS:
        rng, item, clicked, times = _day(day)
        rows = [
            {
                "ts": int(at.timestamp() * 1000),
                "uuid": rng.bytes(16).hex(),
                "user": {"id": int(rng.integers(300))} | ({"age": int(rng.integers(18, 70))} if n % 3 else {}),
                "post": {"sku": f"p{item[n]}", "tags": rng.choice(WORDS, 2).tolist()},
                "action": "click" if clicked[n] else "view",
                "reward": float(clicked[n] * 10 + rng.random()),
            }
            for n, at in enumerate(times)
        ]
        (folder / f"events-{day}.json.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    features = {"categorical": ["user.id", "post.sku"], "numeric": ["user.age"], "multi": {"post.tags": {}}}
    logs = {"path": f"{folder}/events-{{day}}.json.gz", "time": "ts"}
    return Stranger(str(folder), "action = 'click'", logs, features, {"uuid": "row's id", "reward": "gives the label"})


def headerless(folder):
    rng, item, clicked, _ = _day(DAYS[0])
    counts = [count or "" for count in rng.geometric(0.05, ROWS) - 1]
    columns = dict(enumerate([clicked.astype(int), counts, [f"{n * 2654435761 % 2**32:08x}" for n in item]]))
    (file := folder / "train").write_text(_lines(columns, "\t", header=False))
    logs = {"path": str(file), "delimiter": "\t", "columns": ["c0", "c1", "c2"], "time": None}
    return Stranger(str(file), "c0", logs, {"categorical": ["c2"], "numeric": ["c1"]}, {})


def adverts(folder):
    for at, day in enumerate(DAYS):
        rng, item, clicked, times = _day(day)
        columns = {
            "id": rng.integers(10**18, 2**64, ROWS, np.uint64),
            "click": np.where(clicked, 1, -1),
            "hour": [f"{time:%y%m%d%H}" for time in times],
            "C14": item * 313 + 15000,
            "keywords": ["|".join(rng.choice(WORDS, size)) for size in rng.integers(0, 4, ROWS)],
        }
        (folder / f"part-{at}").write_text(_lines(columns, ","), encoding="utf-16")
    logs = {"path": str(folder), "time": "hour", "time_format": "yyMMddHH"}
    return Stranger(str(folder), "click", logs, {"categorical": ["C14"], "multi": {"keywords": {}}}, {"id": "row's id"})


SHAPES = [warehouse, spreadsheet, events, headerless, adverts]
