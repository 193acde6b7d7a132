"""The same rows, in random formats, types, codecs and parts, give the same records."""

import csv
import io
import json
import random
from datetime import timedelta
from decimal import Decimal
from itertools import pairwise

import fastavro
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc

from freshrank.logs import parts
from freshrank.periods import shifted
from tests.builders import DAY
from tests.jobs.extracting import NOON, rows_of, run_each_day_alone
from tests.stock_reader import key_of

SEEDS = 20
FEATURES = {"categorical": ["user", "item", "device"], "numeric": ["n", "price"], "multi": {"tags": {}}}
ROWS = [
    {
        "n": n,
        "user": None if n < 12 or n % 9 == 0 else 12_345_601 + n % 5,
        "item": None if n < 12 else ["007", "7", "café crème", 'a,"b"\nc', "12e45678"][n % 5],
        "price": None if n < 12 else n / 4 - 5,
        "tags": None if n < 12 else [[], [3], [10, 3, 2**40]][n % 3],
        "device": "ios" if n < 30 else "smart tv",
        "at": NOON + timedelta(seconds=n),
        "clicked": n % 3 == 0,
    }
    for n in range(48)
]
_SAME = lambda value: value  # noqa: E731
# Each column's ways to be written in any format, and then those for formats with types and for text.
ANYWHERE = {
    "n": [int, float, str],
    "user": [int, float, str, lambda user: f"{user:.7E}".replace("E+0", "E"), lambda user: f"{user}.0"],
    "item": [str],
    "price": [float, str],
    "tags": [
        _SAME,
        str,
        json.dumps,
        lambda t: "|".join(map(str, t)),
        lambda t: list(map(float, t)),
        lambda t: list(map(str, t)),
    ],
    "device": [str],
    "at": [str, lambda at: at.isoformat(), lambda at: int(at.timestamp()), lambda at: int(at.timestamp() * 1000)],
    "clicked": [bool, int, float, str],
}
TYPED = {"user": [Decimal], "item": [str.encode], "at": [_SAME, lambda at: at.replace(tzinfo=None)]}
AVRO = {"int64": "long", "double": "double", "string": "string", "bool": "boolean", "binary": "bytes", "null": "null"}


def written(draw, rows, names, kind):
    ways = {name: draw.choice(ANYWHERE[name] + TYPED.get(name, []) * (kind in ("parquet", "orc"))) for name in names}
    columns = {name: [None if row[name] is None else ways[name](row[name]) for row in rows] for name in names}
    rows, out = [dict(zip(names, values, strict=True)) for values in zip(*columns.values(), strict=True)], io.BytesIO()
    if kind == "parquet":
        table = pa.table({name: restyled(draw, pa.array(values)) for name, values in columns.items()})
        pq.write_table(
            table,
            out,
            row_group_size=draw.choice([3, 100]),
            compression=draw.choice(["none", "snappy", "gzip", "zstd", "lz4"]),
        )
    elif kind == "orc":
        arrays = {name: pa.array(values) for name, values in columns.items()}
        table = pa.table(
            {name: own for name, own in arrays.items() if "null" not in str(own.type)} or {"n": pa.array([], pa.int8())}
        )
        orc.write_table(table, out, compression=draw.choice(["uncompressed", "zlib", "zstd"]))
    elif kind == "avro":
        fields = [{"name": name, "type": avro_type(pa.array(values).type)} for name, values in columns.items()]
        fastavro.writer(
            out,
            {"type": "record", "name": "row", "fields": fields},
            rows,
            draw.choice(["null", "deflate", "snappy", "zstandard"]),
        )
    else:
        text = io.StringIO()
        if kind == "csv":
            writer = csv.DictWriter(text, names, delimiter=draw.choice(",;\t"), quoting=draw.choice([0, 1]))
            writer.writeheader()
            writer.writerows(rows)
        else:
            text.writelines(
                json.dumps(row, ensure_ascii=draw.random() < 0.5) + draw.choice(["\n", "\r\n", ""]) for row in rows
            )
        content = text.getvalue().encode(draw.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
        if not (codec := draw.choice([None, None, "gzip", "bz2", "zstd", "lz4"])):
            return content
        with pa.CompressedOutputStream(sink := pa.BufferOutputStream(), codec) as stream:
            stream.write(content)
        return sink.getvalue().to_pybytes()
    return out.getvalue()


def restyled(draw, values):
    if values.type == pa.string():
        return draw.choice([values, values.dictionary_encode(), values.cast(pa.large_string())])
    if pa.types.is_timestamp(values.type):
        return values.cast(pa.timestamp(draw.choice(["ms", "us", "ns"]), values.type.tz))
    return values.cast(draw.choice([pa.int64(), pa.uint64()])) if values.type == pa.int64() else values


def avro_type(kind):
    own = {"type": "array", "items": avro_type(kind.value_type)} if pa.types.is_list(kind) else AVRO[str(kind)]
    return own if own == "null" else ["null", own]


def save_at_random(draw, folder):
    """The first part has only nulls in most columns, and some parts have no rows."""
    cuts, partitioned = (
        sorted([0, 12, 30, 30, len(ROWS), *draw.choices(range(len(ROWS)), k=draw.randrange(4))]),
        draw.random() < 0.3,
    )
    for at, (start, stop) in enumerate(pairwise(cuts)):
        kind, names = draw.choice(["parquet", "orc", "avro", "csv", "jsonl"]), draw.sample(list(ROWS[0]), len(ROWS[0]))
        below = f"device={ROWS[start]['device'].replace(' ', '%20')}" if partitioned else ""
        (folder / below).mkdir(parents=True, exist_ok=True)
        content = written(draw, ROWS[start:stop], [name for name in names if name != "device" or not partitioned], kind)
        (folder / below / f"part-{at}{draw.choice(['', '.' + kind])}").write_bytes(content)


@pytest.mark.usefixtures("spark")
@pytest.mark.parametrize("where", [None, "n >= 0 AND coalesce(user, '') != '0' AND year(at) = 2026"])
@pytest.mark.slow
def test_the_records_depend_on_the_rows_alone(settings, tmp_path, monkeypatch, where):
    monkeypatch.setattr(parts, "SPLIT_BYTES", 700)
    for seed in range(SEEDS):
        save_at_random(random.Random(seed + SEEDS * bool(where)), tmp_path / "logs" / shifted(DAY, -seed))
    manifests = run_each_day_alone(
        settings, logs={"path": f"{tmp_path}/logs/{{day}}", "time": "at", "where": where}, features=FEATURES
    )
    expected = [
        {
            "singles": [key_of(name, str(row[name] or "")) for name in FEATURES["categorical"]],
            "numbers": [row["n"], np.nan if row["price"] is None else row["price"]],
            "lists": [[key_of("tags", str(tag)) for tag in row["tags"] or ()]],
            "labels": [row["clicked"]],
        }
        for row in ROWS
    ]
    assert len(manifests) == SEEDS
    for manifest in manifests:
        found = [{name: row[name] for name in expected[0]} for row in rows_of(settings, *manifest.slices)]
        assert (manifest.day, manifest.rejected, manifest.filtered) == (manifest.day, {}, 0)
        np.testing.assert_equal(sorted(found, key=lambda row: row["numbers"][0]), expected, manifest.day)
