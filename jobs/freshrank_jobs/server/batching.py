"""Batches the requests that arrive while a model is busy. No request ever waits for others to arrive."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from freshrank_jobs.server.json_tensors import Tensors

MAX_BATCH_ROWS = 4000


class Batcher:
    """Batches calls to a model whose score for a row does not depend on the other rows."""

    def __init__(self, run: Callable[[Tensors], Tensors]) -> None:
        self._run, self._worker = run, ThreadPoolExecutor(1)
        self._waiting: deque[tuple[Tensors, Future[Tensors]]] = deque()

    def __call__(self, inputs: Tensors) -> Tensors:
        lengths = {tensor.shape[:1] for tensor in inputs.values()}
        if len(lengths) > 1 or lengths == {()}:
            return self._run(inputs)
        answer = Future[Tensors]()
        self._waiting.append((inputs, answer))
        self._worker.submit(self._take_turn)
        return answer.result()

    def _take_turn(self) -> None:
        batch, rows = list[tuple[Tensors, Future[Tensors]]](), 0
        while self._waiting and (not batch or rows + _rows(self._waiting[0][0]) <= MAX_BATCH_ROWS):
            batch.append(self._waiting.popleft())
            rows += _rows(batch[-1][0])
        self._answer(batch)

    def _answer(self, batch: list[tuple[Tensors, Future[Tensors]]]) -> None:
        if len(batch) > 1:
            # One bad request must not fail the others, so then each is run alone.
            with suppress(Exception):
                starts = np.cumsum([0, *(_rows(inputs) for inputs, _ in batch)])
                outputs = self._run(
                    {name: np.concatenate([inputs[name] for inputs, _ in batch]) for name in batch[0][0]}
                )
                if all(len(tensor) == starts[-1] for tensor in outputs.values()):
                    for (_, answer), start, stop in zip(batch, starts, starts[1:], strict=False):
                        answer.set_result({name: tensor[start:stop] for name, tensor in outputs.items()})
                    return
        for inputs, answer in batch:
            try:
                answer.set_result(self._run(inputs))
            except Exception as error:
                answer.set_exception(error)


def _rows(inputs: Tensors) -> int:
    return len(next(iter(inputs.values())))
