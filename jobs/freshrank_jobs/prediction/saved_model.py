"""Runs an export through TensorFlow's C API. Importing its Python package takes longer than scoring most files."""

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.errors import DamagedError, FreshrankError, PermanentError, error_summary
from freshrank.records.interface import DEFAULT
from freshrank_client.messages import DT_FLOAT, DT_STRING, message_class

# A serialised ConfigProto with device_count {"GPU": 0}. The GPUs belong to training.
_WITHOUT_GPUS = b"\n\x07\n\x03GPU\x10\x00"
# A TF_TString that only points at its text is three words: the length above this two-bit tag, the address and a spare.
_VIEW_TAG = 3


class _Port(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


class _Buffer(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("length", c_size_t))


# Each function's result, and then its arguments.
_FUNCTIONS: dict[str, list[type | None]] = {
    **{f"TF_New{kind}": [c_void_p] for kind in ("Status", "SessionOptions", "Graph", "Buffer")},
    **{f"TF_Delete{kind}": [None, c_void_p] for kind in ("Status", "SessionOptions", "Graph", "Buffer", "Tensor")},
    "TF_DeleteSession": [None, c_void_p, c_void_p],
    "TF_GetCode": [c_int, c_void_p],
    "TF_Message": [c_char_p, c_void_p],
    "TF_SetConfig": [None, c_void_p, c_char_p, c_size_t, c_void_p],
    "TF_LoadSessionFromSavedModel": [c_void_p, c_void_p, c_void_p, c_char_p, c_void_p, c_int, *[c_void_p] * 3],
    "TF_GraphOperationByName": [c_void_p, c_void_p, c_char_p],
    "TF_AllocateTensor": [c_void_p, c_int, c_void_p, c_int, c_size_t],
    "TF_TensorData": [c_void_p, c_void_p],
    "TF_TensorByteSize": [c_size_t, c_void_p],
    "TF_SessionRun": [None, *[c_void_p] * 4, c_int, c_void_p, c_void_p, c_int, c_void_p, c_int, c_void_p, c_void_p],
}


class SavedModel:
    """The default signature of an export. Its files may be removed once it is loaded, and threads may share it."""

    def __init__(self, folder: Path) -> None:
        tf, tags = _library(), (c_char_p * 1)(b"serve")
        graph = tf.TF_NewGraph()
        with _temporary("SessionOptions") as options, _temporary("Buffer") as meta_graph:
            with _status(FreshrankError, "TensorFlow cannot start") as status:
                tf.TF_SetConfig(options, _WITHOUT_GPUS, len(_WITHOUT_GPUS), status)
            with _status(DamagedError, "The model's files cannot be loaded") as status:
                arguments = options, None, bytes(folder), tags, 1, graph, meta_graph, status
                self._session = tf.TF_LoadSessionFromSavedModel(*arguments)
            buffer = _Buffer.from_address(meta_graph)
            signatures = message_class("MetaGraph").FromString(ctypes.string_at(buffer.data, buffer.length))
        weakref.finalize(self, _close, self._session, graph).atexit = False
        signature = next(entry.value for entry in signatures.signature_def if entry.key == DEFAULT)
        self._inputs = {entry.key: _port(graph, entry.value.name) for entry in signature.inputs}
        self._outputs = {entry.key: _port(graph, entry.value.name) for entry in signature.outputs}

    def __call__(self, request: pa.Table) -> dict[str, np.ndarray]:
        """Return each label's scores. The request has text, floats or lists of floats for each input, and no nulls."""
        tf, results = _library(), (c_void_p * len(self._outputs))()
        with ExitStack() as cleanup:
            tensors = [cleanup.enter_context(_tensor(request[name].combine_chunks())) for name in self._inputs]
            feeds = (_Port * len(tensors))(*self._inputs.values()), (c_void_p * len(tensors))(*tensors), len(tensors)
            fetches = (_Port * len(results))(*self._outputs.values()), results, len(results)
            with _status(PermanentError, "The model refused the rows") as status:
                tf.TF_SessionRun(self._session, None, *feeds, *fetches, None, 0, None, status)
            for tensor in results:
                cleanup.callback(tf.TF_DeleteTensor, tensor)
            contents = (ctypes.string_at(tf.TF_TensorData(tensor), tf.TF_TensorByteSize(tensor)) for tensor in results)
            return {label: np.frombuffer(data, np.float32) for label, data in zip(self._outputs, contents, strict=True)}


@cache
def _library() -> ctypes.CDLL:
    package = find_spec("tensorflow")
    if not (package and package.origin and (files := sorted(Path(package.origin).parent.glob("libtensorflow_cc.*")))):
        raise PermanentError("TensorFlow's library libtensorflow_cc is not installed. Install freshrank again.")
    library = ctypes.CDLL(str(files[0]))
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@contextmanager
def _temporary(kind: str) -> Iterator[int]:
    handle = getattr(_library(), f"TF_New{kind}")()
    try:
        yield handle
    finally:
        getattr(_library(), f"TF_Delete{kind}")(handle)


@contextmanager
def _status(error: type[FreshrankError], problem: str) -> Iterator[int]:
    with _temporary("Status") as status:
        yield status
        if _library().TF_GetCode(status):
            message = _library().TF_Message(status).decode(errors="replace")
            raise error(f"{problem}: {error_summary(error(message))}")


@contextmanager
def _tensor(values: pa.Array) -> Iterator[int]:
    if values.type == pa.string():
        # The tensor points into these texts. Each ends in a NUL, because some ops read it as a C string.
        texts = pc.binary_join_element_wise(values, "", "\0")
        offsets = np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1).astype(np.int64)
        words = (np.diff(offsets) - 1) << 2 | _VIEW_TAG, texts.buffers()[2].address + offsets[:-1], offsets[:-1] * 0
        dtype, content, shape = DT_STRING, np.column_stack(words), [len(values)]
    else:
        content = values.flatten().to_numpy().reshape(len(values), -1) if values.type.num_fields else values.to_numpy()
        dtype, shape = DT_FLOAT, list(content.shape)
    tensor = _library().TF_AllocateTensor(dtype, (ctypes.c_int64 * len(shape))(*shape), len(shape), content.nbytes)
    try:
        ctypes.memmove(_library().TF_TensorData(tensor), content.ctypes.data, content.nbytes)
        yield tensor
    finally:
        _library().TF_DeleteTensor(tensor)


def _port(graph: int, tensor_name: str) -> _Port:
    operation, _, index = tensor_name.rpartition(":")
    return _Port(_library().TF_GraphOperationByName(graph, operation.encode()), int(index))


def _close(session: int, graph: int) -> None:
    with _temporary("Status") as status:
        _library().TF_DeleteSession(session, status)
    _library().TF_DeleteGraph(graph)
