"""One training process of several. Its launcher gives it the pipeline, the rendezvous, a rank and the settings."""

import json
import logging
import os
import socket
import sys
import threading
import time

from freshrank.errors import FreshrankError, error_summary
from freshrank.settings import Settings
from freshrank.startup import exit_with_parent, hide_gpus, start_lean
from freshrank.state.database import fenced_by
from freshrank.state.runs import Run
from freshrank.state.workspace import open_workspace
from freshrank_jobs.training.hosts import Rendezvous

log = logging.getLogger("freshrank")
# The launcher reports the first worker that ends, which should be the one that knows what went wrong.
SECONDS_FOR_THE_CAUSE = 60


def main(rendezvous: Rendezvous, rank: int, settings: Settings) -> int:
    from freshrank_jobs.training.evaluator import evaluate_plan
    from freshrank_jobs.training.learner import learn_plan
    from freshrank_models.distributed.devices import take_share
    from freshrank_models.distributed.workers import LostWorkerError, WorkerGroup

    request = rendezvous.request
    work = learn_plan if request.stage == "train" else evaluate_plan
    if request.stage != "train":
        hide_gpus()
    try:
        take_share(rank % request.workers, request.workers)
        host = (settings.train_address if request.hosts > 1 else None) or "127.0.0.1"
        listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
        addresses = rendezvous.exchange_addresses(rank, host, listener.getsockname()[1])
        workers = WorkerGroup.join(listener, addresses, rank, request.lease_token)
        with fenced_by(rendezvous.workspace.database, request.lease_token):
            work(Run(rendezvous.workspace, request.run), settings, workers, request.workers)
    except FreshrankError as error:
        rendezvous.report_failure(rank, error)
    except LostWorkerError as error:
        log.warning("Worker %s lost touch with the others: %s", rank, error_summary(error))
        time.sleep(SECONDS_FOR_THE_CAUSE)
    except Exception as error:
        log.exception("Worker %s failed", rank)
        rendezvous.report_failure(rank, FreshrankError(f"Worker {rank} failed: {error_summary(error)}"))
    else:
        threading.Event().wait()  # The launcher ends us, and would take an exit for a failure.
    return 1


if __name__ == "__main__":
    start_lean()
    exit_with_parent()
    logging.basicConfig(format="%(message)s")
    pipeline, name, rank, given = sys.argv[1:]
    log.setLevel(logging.INFO if rank == "0" else logging.WARNING)
    own = Settings(**json.loads(given))
    # Exit without clean-up, because TensorFlow's would wait for the other workers.
    os._exit(main(Rendezvous(open_workspace(own, pipeline), name), int(rank), own))
