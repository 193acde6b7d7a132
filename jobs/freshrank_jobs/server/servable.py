"""Loads one version of a model, and runs its requests in batches."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.util import deprecation
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from freshrank.errors import error_summary

Code = Literal["INVALID_ARGUMENT", "FAILED_PRECONDITION", "NOT_FOUND", "RESOURCE_EXHAUSTED", "DATA_LOSS", "UNKNOWN"]
# The limits on the size of one request.
MAX_REQUEST_BYTES, MAX_VALUES, MAX_NESTING = 64 << 20, 1 << 24, 32
DEFAULT_SIGNATURE, GRAPH_FILE = "serving_default", "saved_model.pb"
MAX_WARM_UP_RECORDS = 1000
# A request is hundreds of tiny ops. Handing them to other threads costs more than running them.
INLINE = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=-1, device_count={"GPU": 0})
MAX_BATCH_ROWS = 4000
Tensors = dict[str, NDArray[Any]]


class ServingError(Exception):
    """An error with the status code that TensorFlow Serving gives it."""

    def __init__(self, message: str, code: Code = "INVALID_ARGUMENT") -> None:
        super().__init__(message)
        self.code = code

    @property
    def http_status(self) -> int:
        known = {"INVALID_ARGUMENT": 400, "FAILED_PRECONDITION": 400, "NOT_FOUND": 404, "RESOURCE_EXHAUSTED": 429}
        return known.get(self.code, 500)


class Servable:
    """Runs a SavedModel in a TF1 session, as the real server does. `tf.saved_model.load` would hide some faults."""

    def __init__(self, folder: Path, on_demand: bool = False) -> None:
        """With `on_demand`, the graph and its weights are only checked now, and loaded by the first prediction."""
        self._folder = folder
        self._runners: dict[str, Callable[[Tensors], Tensors]] = {}
        self.signatures: dict[str, Any] = {}
        if on_demand:
            self._check()
        else:
            self._load()

    def shares_files_with(self, folder: Path) -> bool:
        """Tell whether `folder` was made of hard links to this version's files."""
        try:
            return (folder / GRAPH_FILE).samefile(self._folder / GRAPH_FILE)
        except OSError:
            return False

    def input_types(self, signature: str) -> dict[str, str]:
        signature = signature or DEFAULT_SIGNATURE
        if signature not in self._types:
            message = f'Serving signature name: "{signature}" not found in signature def'
            raise ServingError(message, "FAILED_PRECONDITION")
        return self._types[signature]

    def predict(self, signature: str, inputs: Tensors) -> Tensors:
        wanted = self.input_types(signature).keys()
        if inputs.keys() != wanted:
            extra, missing = (",".join(sorted(names)) for names in (inputs.keys() - wanted, wanted - inputs.keys()))
            raise ServingError(f"The inputs do not fit. Sent extra: {{{extra}}}. Missing but required: {{{missing}}}.")
        if not self._runners:
            self._load()
        return self._runners[signature or DEFAULT_SIGNATURE](inputs)

    @cached_property
    def _types(self) -> dict[str, dict[str, str]]:
        return {
            name: {key: tf.as_dtype(tensor.dtype).name for key, tensor in sorted(signature.inputs.items())}
            for name, signature in self.signatures.items()
        }

    def _check(self) -> None:
        with _loading():
            (graph,) = SavedModel.FromString((self._folder / GRAPH_FILE).read_bytes()).meta_graphs
            self.signatures = dict(graph.signature_def)
            variables = tf.train.load_checkpoint(str(self._folder / "variables/variables"))
            for name in variables.get_variable_to_shape_map():
                variables.get_tensor(name)  # This verifies its checksum.

    def _load(self) -> None:
        session = tf.compat.v1.Session(graph=tf.Graph(), config=INLINE)
        runners: dict[str, Callable[[Tensors], Tensors]] = {}
        with _loading(), deprecation.silence(), session.graph.as_default():
            graph = tf.compat.v1.saved_model.loader.load(session, ["serve"], str(self._folder))
            self.signatures = dict(graph.signature_def)
            for name, signature in self.signatures.items():
                ends = ({key: i.name for key, i in side.items()} for side in (signature.inputs, signature.outputs))
                run = partial(_run, session, *ends)
                # Only here is it known that each input has a value for each row, and that rows are scored apart.
                by_row = name == DEFAULT_SIGNATURE and (self._folder / "assets.extra/freshrank.json").exists()
                runners[name] = Batcher(run) if by_row else run
            self._runners = runners
            self._warm_up(self._folder / "assets.extra" / "tf_serving_warmup_requests")

    def _warm_up(self, path: Path) -> None:
        if not path.exists():
            return
        for number, record in enumerate(tf.compat.v1.io.tf_record_iterator(str(path)), 1):
            if number > MAX_WARM_UP_RECORDS:
                raise ServingError(f"Number of warmup records exceeds the maximum ({MAX_WARM_UP_RECORDS})")
            try:
                request = PredictionLog.FromString(record).predict_log.request
            except DecodeError:
                raise ServingError(f"Failed to parse warmup record from {path}") from None
            self.predict(request.model_spec.signature_name, {k: tf.make_ndarray(v) for k, v in request.inputs.items()})


@contextmanager
def _loading() -> Iterator[None]:
    try:
        yield
    except ServingError:
        raise
    except Exception as error:
        code: Code = "DATA_LOSS" if isinstance(error, tf.errors.DataLossError) else "UNKNOWN"
        raise ServingError(error_summary(error), code) from None


def _run(session: Any, feeds: dict[str, str], fetches: dict[str, str], inputs: Tensors) -> Tensors:
    try:
        return dict(session.run(fetches, {feeds[name]: value for name, value in inputs.items()}))
    except (tf.errors.OpError, ValueError) as error:
        message = " ".join(line for line in str(error).splitlines() if line.strip())[:1000]
        wrong_input = isinstance(error, tf.errors.InvalidArgumentError | ValueError)
        raise ServingError(message, "INVALID_ARGUMENT" if wrong_input else "UNKNOWN") from None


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
                joined = {name: np.concatenate([inputs[name] for inputs, _ in batch]) for name in batch[0][0]}
                outputs = self._run(joined)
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
