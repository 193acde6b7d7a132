import os

import psutil

from freshrank_jobs.local.services import Service, stop
from tests.waiting import until


def test_a_service_is_stopped_before_its_children_so_that_it_restarts_none(tmp_path, monkeypatch):
    script = "for _ in $(seq 40); do sleep 600 & done; wait"
    service = Service.start(["sh", "-c", script], os.environ, tmp_path / "log")
    told, terminate = [], psutil.Process.terminate
    monkeypatch.setattr(psutil.Process, "terminate", lambda process: (told.append(process.pid), terminate(process)))
    try:
        until(lambda: len(service.family()) == 41, pause=0.05)
    finally:
        stop([service])
    assert (told[0], len(told), service.is_running) == (service.pid, 41, False)
