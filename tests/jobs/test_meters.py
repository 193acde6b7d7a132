import math
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from types import SimpleNamespace

import pynvml
import pytest

from freshrank_jobs.meters import gpu_busy_share, readings, resident_bytes


def memory_around_a_child():
    code = "held = b'x' * 300_000_000; print(flush=True); input()"
    with readings(resident_bytes) as memory:
        child = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        child.stdout.readline()
    child.communicate(b"\n")
    return memory


def test_memory_includes_child_processes(monkeypatch):
    monkeypatch.delenv("PYSPARK_GATEWAY_PORT", raising=False)
    # In a process of its own, because this one's other children, such as Spark, grow and shrink meanwhile.
    with ProcessPoolExecutor(1, get_context("spawn")) as apart:
        memory = apart.submit(memory_around_a_child).result()
    assert 250e6 < max(memory) - memory[0] < 500e6


@pytest.mark.parametrize(("visible", "share"), [(None, 0.1), ("1,0", 0.8), ("GPU-abc", 0.5), ("7", math.nan)])
def test_gpu_use_is_read_from_the_first_visible_device_of_a_stand_in_driver(monkeypatch, visible, share):
    def rates(gpu):
        if gpu == 7:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return SimpleNamespace(gpu={0: 10, 1: 80, "GPU-abc": 50}[gpu])

    for name in ("nvmlInit", "nvmlShutdown", "nvmlDeviceGetHandleByIndex", "nvmlDeviceGetHandleByUUID"):
        monkeypatch.setattr(pynvml, name, lambda gpu=None: gpu)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", rates)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible) if visible else monkeypatch.delenv(
        "CUDA_VISIBLE_DEVICES", False
    )
    assert gpu_busy_share() == pytest.approx(share, nan_ok=True)
