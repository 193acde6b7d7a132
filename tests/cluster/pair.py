"""One of two workers that compile their steps and use TensorFlow's collectives, as on GPUs: `pair FOLDER RANK`."""

import os
import socket
import sys
from pathlib import Path

import psutil

from freshrank.records.manifest import Manifest
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.training import checkpoint
from freshrank_models.training.passes import Limits
from freshrank_models.training.starts import start
from freshrank_models.training.trainer import learn
from tests.builders import make_spec


def spec_of(case):
    return make_spec(features={"numeric": ["price"]}) if case == "numbers" else make_spec()


def main(folder, rank, listener):
    addresses = [("127.0.0.1", 2220), ("127.0.0.1", 2221)]
    workers = WorkerGroup.join(socket.socket(fileno=listener), addresses, rank, "secret", on_devices=True)
    for found in psutil.Process().net_connections():
        if found.status == psutil.CONN_LISTEN:
            server = socket.socket(fileno=os.dup(found.fd))
            print("listens on", server.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).strip(b"\0").decode())
    for case in sorted(folder.glob("*.json")):
        slices, own = Manifest.read(case).slices, folder / f"{case.stem}-{rank}"
        trainer, table = start(own, folder, slices, spec_of(case.stem), workers=workers)
        trainer.compiled = True
        done = learn(trainer, table, folder, slices, batch_size=64, limits=Limits(1 << 30))
        (whole := folder / f"{case.stem}-whole-{rank}").mkdir()
        checkpoint.save(trainer, whole)
        checkpoint.collect_table(table, whole, workers)
        print(case.stem, done.rows, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
