"""Workers that are threads of one process, connected over loopback."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.ranker import Ranker


def together(size, work, before=lambda addresses: None):
    """Call `work` with each worker's group, and return the results by rank."""
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(size)]
    addresses, lock, build = [each.getsockname() for each in listeners], threading.Lock(), Ranker.__init__
    before(addresses)

    def one_at_a_time(*arguments):
        with lock:  # Keras has one seed for the whole process.
            build(*arguments)

    def worker(rank):
        workers = WorkerGroup.join(listeners[rank], addresses, rank, "secret")
        try:
            return work(workers)
        finally:  # As when a process ends, so that the others do not wait for a worker that has failed.
            workers.hang_up()

    with patch.object(Ranker, "__init__", one_at_a_time), ThreadPoolExecutor(size) as pool:
        return list(pool.map(worker, range(size)))
