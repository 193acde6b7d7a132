"""The parts of TensorFlow Serving's protocol buffers that freshrank uses. The official ones import TensorFlow.

They are in a pool of their own, so they can share a process with the official ones. A map is a list of entries.
"""

from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

DT_FLOAT, DT_STRING = 1, 7

# Each field has its number and its type. A star marks a repeated one.
_MESSAGES = {
    "Int64Value": {"value": (1, "int64")},
    "ModelSpec": {
        "name": (1, "string"),
        "version": (2, "Int64Value"),
        "signature_name": (3, "string"),
        "version_label": (4, "string"),
    },
    "Dim": {"size": (1, "int64")},
    "Shape": {"dim": (2, "*Dim")},
    "Tensor": {
        "dtype": (1, "int32"),
        "tensor_shape": (2, "Shape"),
        "tensor_content": (4, "bytes"),
        "float_val": (5, "*float"),
        "string_val": (8, "*string"),
    },
    "PredictRequest": {"model_spec": (1, "ModelSpec"), "inputs": (2, "*TensorEntry")},
    "PredictResponse": {"outputs": (1, "*TensorEntry")},
    "MetadataRequest": {"model_spec": (1, "ModelSpec"), "metadata_field": (2, "*string")},
    "MetadataResponse": {"model_spec": (1, "ModelSpec"), "metadata": (2, "*AnyEntry")},
    "Any": {"value": (2, "Signatures")},
    "Signatures": {"signature_def": (1, "*SignatureEntry")},
    "MetaGraph": {"signature_def": (5, "*SignatureEntry")},
    "Signature": {"inputs": (1, "*TensorInfoEntry"), "outputs": (2, "*TensorInfoEntry")},
    "TensorInfo": {"name": (1, "string"), "dtype": (2, "int32"), "tensor_shape": (3, "Shape")},
    **{
        f"{name}Entry": {"key": (1, "string"), "value": (2, name)}
        for name in ("Tensor", "Any", "Signature", "TensorInfo")
    },
}


def _pool() -> DescriptorPool:
    file, pool = FileDescriptorProto(name="serving.proto", syntax="proto3"), DescriptorPool()
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, written) in fields.items():
            field, kind = message.field.add(name=field_name, number=number), written.lstrip("*")
            field.label = field.LABEL_REPEATED if written != kind else field.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
    pool.Add(file)
    return pool


_POOL = _pool()


def message_class(name: str) -> Any:
    return GetMessageClass(_POOL.FindMessageTypeByName(name))
