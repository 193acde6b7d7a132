"""A caller that follows the steps in docs/serving.md, and nothing else, gets what the Python client gets.

The tests run in order, and each goes on from the one before.
"""

import hashlib
import json
import math
import shutil
from functools import partial

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from freshrank.periods import shifted
from freshrank_client import Client
from freshrank_jobs.context import Context
from freshrank_jobs.release.folder import ServingFolder
from freshrank_jobs.release.overrides import approve, roll_back
from tests.builders import DAY, make_spec, shop_rows
from tests.jobs.test_ranking import run_stages
from tests.waiting import until

NAME, REFRESHED = "protocol", 1_780_000_000_000_002


class Caller:
    def __init__(self, url):
        self.http = httpx.Client(base_url=f"{url}/v1/models/{NAME}", trust_env=False, timeout=60)

    def call(self, number, signature, inputs):
        body = json.dumps({"signature_name": signature, "inputs": inputs})
        return self.http.post(f"/versions/{number}:predict", content=body).raise_for_status().json()["outputs"]

    def labelled(self, label):
        metadata = self.http.get(f"/labels/{label}/metadata").json()
        number = int(metadata["model_spec"]["version"])
        description = json.loads(self.call(number, "describe", {"ignored": [""]})[0])
        return number, description, metadata["metadata"]["signature_def"]["signature_def"]

    def rank(self, columns):
        """Return the version and its scores."""
        stable, challenger = self.labelled("stable"), self.labelled("challenger")
        version, canary = challenger[0] % 1_000_000, challenger[1]["canary"]
        digest = hashlib.sha256(f"{NAME}:{version}:{columns[canary['user']]}".encode()).digest()
        is_able = challenger[1]["signatures"]["rank"].keys() <= columns.keys()
        is_chosen = is_able and int.from_bytes(digest[:4], "big") < canary["share"] * 2**32
        number, description, tensors = challenger if is_chosen else stable

        signatures = description["signatures"]
        optional = signatures["rank_overriding"].keys() - signatures["rank"].keys()
        signature = "rank_overriding" if optional & columns.keys() else "rank"
        for column in signatures["rank"].keys() - columns.keys():
            self.http.get(f"/labels/lenient_{column}/metadata").raise_for_status()
        types = {name: tensor["dtype"] for name, tensor in tensors[signature]["inputs"].items()}
        missing = {name: "" if kind == "DT_STRING" else math.nan for name, kind in types.items()}
        inputs = {name: columns.get(column, missing[name]) for column, name in signatures[signature].items()}
        return number % 1_000_000, self.call(number, signature, inputs)


class Shop:
    """Version 1 is live. Version 2 takes no price, and is the challenger for half of the users, as if refreshed."""

    def __init__(self, settings, folder):
        self.settings, self.folder, self.caller = settings, folder, Caller(settings.serving_url)
        pq.write_table(pa.table({"item": range(30), "title": ["Even news", "Odd news"] * 15}), folder / "items.parquet")
        self.run(0, ["price"])
        self.run(1, [])
        serving = ServingFolder(settings)
        copy = partial(shutil.copytree, serving.files(NAME, 2), dirs_exist_ok=True)
        serving.stage(NAME, REFRESHED, serving.run_of(NAME, 2), copy)
        entry = serving.entry(NAME)
        serving.configure(NAME, loaded := entry.but(versions=entry.versions | {REFRESHED}))
        until(lambda: self.caller.http.get(f"/versions/{REFRESHED}/metadata").is_success, pause=0.1)
        serving.configure(NAME, loaded.but(challenger=REFRESHED))
        until(lambda: self.caller.labelled("challenger")[0] == REFRESHED, pause=0.1)

    def run(self, offset, numeric, **release):
        day, rows = shifted(DAY, offset), shop_rows(4000, offset)
        pq.write_table(rows.append_column("version", pa.nulls(4000, pa.int64())), self.folder / f"{day}.parquet")
        joins = [{"path": f"{self.folder}/items.parquet", "key": "item"}]
        self.spec = make_spec(
            name=NAME,
            logs={"path": f"{self.folder}/{{day}}.parquet", "joins": joins, "served_version": "version"},
            labels={"click": "_label_click"},
            features={"categorical": ["user", "item"], "numeric": numeric, "text": ["title"], "wide_crosses": []},
            group="user",
            release=release or {"mode": "canary", "share": 0.5},
        )
        run_stages(Context(self.settings, self.spec, day))

    def client(self):
        return Client(self.settings.serving_url, NAME, timeout=60)


@pytest.fixture(scope="module")
def shop(services, tmp_path_factory, spark):
    return Shop(services, tmp_path_factory.mktemp("protocol"))


def test_the_same_users_get_a_refreshed_challenger_and_a_new_items_title_counts(shop):
    candidates, versions = [{"item": 1}, {"item": "new", "title": "Even news"}, {"item": "new"}], set()
    with shop.client() as client:
        for user in range(20):
            ranking = client.rank({"user": user, "price": 3}, candidates)
            columns = {"user": str(user), "price": 3, "item": ["1", "new", "new"], "title": ["", "Even news", ""]}
            version, scores = shop.caller.rank(columns)
            assert version == ranking.version
            assert scores == pytest.approx(ranking.scores, abs=1e-6)
            assert scores[1] > scores[2] + 0.001
            versions.add(version)
    assert versions == {1, 2}


def test_a_rollback_fails_no_caller_that_has_dropped_an_input_even_one_that_starts_afterwards(shop, caplog):
    request, columns = ({"user": 1}, [{"item": 1}, {"item": 2}]), {"user": "1", "item": ["1", "2"]}
    with shop.client() as running:
        with pytest.raises(ValueError, match="Version 1 needs price"):
            running.rank(*request)
        approve(shop.settings, shop.spec, 2, "ann", "the callers have moved")
        assert running.rank(*request).version == 2
        roll_back(shop.settings, shop.spec, None, "ann", "clicks fell", keep_days=True)
        assert running.rank(*request).version == 1
    with shop.client() as new:
        ranking = new.rank(*request)
        assert ranking == new.rank({"user": 1, "price": None}, request[1])
        with pytest.raises(ValueError, match="Version 1 needs user"):
            new.rank({}, request[1])
    assert "Since a rollback, version 1 scores price as missing" in caplog.text
    np.testing.assert_allclose(shop.caller.rank(columns)[1], ranking.scores, atol=1e-6)


def test_the_version_after_the_rollback_answers_those_callers_too(shop):
    shop.run(2, ["price"], mode="auto")
    with shop.client() as client:
        assert client.rank({"user": 1}, [{"item": 1}]).version == 3
