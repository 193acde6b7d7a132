"""All that surrounds the pipeline in a soak: its logs, its disk, its database and MLflow, and the ways they break."""

import os
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from freshrank.periods import day_number, start_of
from freshrank.settings import Settings
from tests.builders import make_spec, shop_rows

ROWS, UNUSABLE, COPIES = 1200, 3, 7
# Each is a change that a team might make. They are made in turn, and the last undoes the others.
RECIPES = [
    {},
    {"model": {"embedding_dim": 4, "hidden": [12]}},
    {"features": {"categorical": ["item"], "numeric": ["price"]}},
    {
        "features": {
            "categorical": ["user", "item"],
            "numeric": ["price"],
            "counters": {"seen": {"by": "item", "windows": ["1d"]}},
        }
    },
]


class World:
    def __init__(self, folder, servers, database_url, pager):
        self.servers, self.logs, self.file = servers, folder / "logs", folder / "shop.yaml"
        home = Path(tempfile.mkdtemp(dir=folder))  # Incidents in memory outlive a soak, under the name of its home.
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3g", "tmpfs", home], check=True)
        self._deaf = socket.socket()
        self._deaf.bind(("127.0.0.1", 0))
        self.settings = Settings(home=home, pipelines=self.file, database_url=database_url, alerts=pager.url)
        self.edits, self.delivered = 0, {}
        self._write_spec()

    def close(self):
        self._deaf.close()
        subprocess.run(["umount", "--lazy", self.settings.home], check=True)

    def deliver(self, day, fault=None):
        """A later delivery of a day has other rows, and more of them."""
        earlier = self.delivered.setdefault(day, [])
        rows = shop_rows(ROWS + 10 * len(earlier), seed=round(day_number(day)) * 10 + len(earlier))
        clicked = rows["_label_click"].to_numpy()
        clicked = np.random.default_rng(0).permutation(clicked) if fault == "shuffled labels" else clicked
        times = round(start_of(day, "UTC").timestamp()) + np.arange(len(rows)) * 60
        rows = rows.drop_columns("_label_click").append_column("at", pa.array(times, pa.timestamp("s", "UTC")))
        rows = rows.append_column("clicked", pa.array(np.where(np.arange(len(rows)) < UNUSABLE, 9, clicked)))
        rows = rows.append_column("id", pa.array(times))
        rows = rows.slice(0, ROWS // 20) if fault == "thin logs" else rows
        rows = pa.concat_tables([rows, rows.slice(len(rows) - COPIES)])
        (folder := self.logs / day).mkdir(parents=True, exist_ok=True)
        pq.write_table(rows, file := folder / "part.parquet")
        if fault == "broken logs":
            file.write_bytes(file.read_bytes()[:-100])
        (folder / "_SUCCESS").touch()
        os.utime(file, (time.time(), time.time()))
        earlier.append(len(rows))

    def change_spec(self):
        self.edits += 1
        self._write_spec()

    def _write_spec(self):
        logs = {"path": f"{self.logs}/{{day}}", "format": "parquet", "time": "at", "id": "id"}
        small = {"train": {"history": "5d"}, "holdout": {"min_rows": 500, "min_positives": 50}}
        spec = make_spec(logs=logs, **small, **RECIPES[self.edits % len(RECIPES)])
        self.file.write_text(spec.model_dump_json(exclude_defaults=True))

    def set_outage(self, fault, is_on):
        if fault == "full disk" and is_on:
            with suppress(OSError), (self.settings.home / "ballast").open("wb", buffering=0) as ballast:
                while ballast.write(bytes(1 << 24)):
                    pass
        elif fault == "full disk":
            (self.settings.home / "ballast").unlink()
        elif fault == "mlflow down":
            uri = f"http://127.0.0.1:{self._deaf.getsockname()[1]}" if is_on else None
            self.settings = self.settings.model_copy(update={"mlflow_uri": uri})
        elif is_on:
            self.servers.kill("postgres")
        else:
            self.servers.start("postgres")
            self.servers.await_postgres()

    def age_files(self):
        """Give what has just been stored the simulated time, from which retention counts. That time is in the past."""
        now = time.time()
        for path in self.settings.storage.rglob("*"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime > now + 86400:
                    os.utime(path, (now, now))
