"""Releases to replicas that are found through DNS, and come and go. Only the resolver is a stand-in."""

import socket
import subprocess
import sys

import pytest

from freshrank.clients import serving
from freshrank.errors import FreshrankError
from freshrank.settings import Settings
from freshrank_jobs.release import fleet
from freshrank_jobs.release.folder import ServingFolder
from freshrank_jobs.release.overrides import roll_back
from tests.jobs.pipeline import Pipeline

pytestmark = pytest.mark.faults


class Replicas:
    def __init__(self, settings):
        self.config, self.port, self.running, self.listed = ServingFolder(settings).config_file, 0, {}, []

    def add(self, address):
        with socket.create_server((address, self.port)) as listener:
            self.port = listener.getsockname()[1]
            command = [sys.executable, "-m", "freshrank_jobs.server.main", self.config, str(listener.fileno())]
            self.running[address] = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
        self.listed.append(address)

    def kill(self, address):
        with self.running.pop(address) as process:
            process.kill()
        self.listed.remove(address)


@pytest.fixture
def replicas(services, tmp_path, monkeypatch):
    settings, resolve = Settings(home=tmp_path, mlflow_uri=services.mlflow_store), socket.getaddrinfo
    (replicas := Replicas(settings)).add("127.0.0.2")

    def getaddrinfo(host, *others, **options):
        if host == "replicas.invalid" and not replicas.listed:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        hosts = replicas.listed if host == "replicas.invalid" else [host]
        return [found for each in hosts for found in resolve(each, *others, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    url = f"dns+http://replicas.invalid:{replicas.port}"
    replicas.pipeline = Pipeline(settings.model_copy(update={"serving_url": url}))
    yield replicas
    for address in list(replicas.running):
        replicas.kill(address)


def test_a_replica_that_comes_during_a_release_is_verified_and_one_that_goes_later_is_not_missed(replicas, monkeypatch):
    replicas.pipeline.run(0)
    check, await_route, verified = fleet.check_latency, fleet.await_route, []

    def check_while_scaling_up(server, *others):
        if not verified:
            replicas.add("127.0.0.3")
        verified.append(server.address.partition("//")[2][:9])
        check(server, *others)

    def await_while_scaling_down(*given):
        if "127.0.0.2" in replicas.listed:
            replicas.kill("127.0.0.2")
        await_route(*given)

    monkeypatch.setattr(fleet, "check_latency", check_while_scaling_up)
    monkeypatch.setattr(fleet, "await_route", await_while_scaling_down)
    assert replicas.pipeline.run(1).outcome == "promoted"
    assert verified == ["127.0.0.2", "127.0.0.3"]
    assert replicas.pipeline.live() == 2


def test_a_replica_that_dies_of_a_version_stops_its_release(replicas, monkeypatch):
    replicas.add("127.0.0.3")
    replicas.pipeline.run(0)
    compare = fleet.compare_scores

    def crash(*given):
        if "127.0.0.2" in replicas.listed:
            replicas.kill("127.0.0.2")
        compare(*given)

    monkeypatch.setattr(fleet, "compare_scores", crash)
    with pytest.raises(FreshrankError, match="has gone"):
        replicas.pipeline.run(1)
    assert replicas.pipeline.live() == 1
    assert replicas.pipeline.run(1).outcome == "promoted"


def test_a_replica_that_is_listed_but_dead_stops_a_release(replicas, monkeypatch):
    monkeypatch.setattr(serving, "UNLISTING_SECONDS", 1)
    replicas.listed.append("127.0.0.4")
    with pytest.raises(FreshrankError, match=r"127\.0\.0\.4:\d+/? does not answer"):
        replicas.pipeline.run(0)


def test_a_rollback_is_made_while_no_replica_is_ready(replicas):
    (pipeline := replicas.pipeline).run(0)
    pipeline.run(1)
    replicas.kill("127.0.0.2")
    with pytest.raises(FreshrankError, match=r"is live, but that is not confirmed.*replicas\.invalid"):
        roll_back(pipeline.settings, pipeline.spec, None, "ann", "it crashes the servers")
    replicas.add("127.0.0.3")
    assert pipeline.live() == 1
