import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from freshrank_jobs.server.servable import Batcher, ServingError


@pytest.mark.parametrize("bad", [False, True])
def test_requests_that_wait_are_run_together_and_each_gets_its_own_rows_or_error(bad):
    sizes, go = [], threading.Event()

    def double(inputs):
        sizes.append(len(inputs["x"]))
        go.wait()
        if (inputs["x"] < 0).any():
            raise ServingError("negative")
        return {"y": 2 * inputs["x"]}

    batcher, requests = Batcher(double), [np.full(size, -1 if bad and size == 3 else size) for size in range(1, 6)]
    with ThreadPoolExecutor(5) as threads:
        answers = [threads.submit(batcher, {"x": request}) for request in requests]
        while not sizes or sizes[0] + sum(len(inputs["x"]) for inputs, _ in list(batcher._waiting)) < 15:
            time.sleep(0.01)
        go.set()
    for request, answer in zip(requests, answers, strict=True):
        if request[0] < 0:
            assert isinstance(answer.exception(), ServingError)
        else:
            np.testing.assert_array_equal(answer.result()["y"], 2 * request)
    assert bad or len(sizes) <= 2
