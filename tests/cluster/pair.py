"""One of two workers, which both keep what they learn: `python -m tests.cluster.pair FOLDER RANK`."""

import os
import socket
import sys
from pathlib import Path

import psutil

from freshrank.records.manifest import Manifest
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.training import checkpoint
from freshrank_models.training.learning import learn
from freshrank_models.training.passes import Limits
from freshrank_models.training.starts import start
from tests.builders import make_spec


def spec_of(case):
    return make_spec(features={"numeric": ["price"]}) if case == "numbers" else make_spec()


def main(folder, rank):
    workers = WorkerGroup.join(["127.0.0.1:2220", "127.0.0.1:2221"], rank)
    for found in psutil.Process().net_connections():
        if found.status == psutil.CONN_LISTEN:
            listener = socket.socket(fileno=os.dup(found.fd))
            print(
                "listens on", listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).strip(b"\0").decode()
            )
    for case in sorted(folder.glob("*.json")):
        slices, own = Manifest.read(case).slices, folder / f"{case.stem}-{rank}"
        trainer, table = start(own, folder, slices, spec_of(case.stem), workers=workers)
        done = learn(trainer, table, folder, slices, batch_size=64, limits=Limits(1 << 30))
        checkpoint.save(trainer, own)
        print(case.stem, done.rows, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
