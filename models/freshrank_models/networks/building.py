"""A network maps `fields` [N, fields, embedding_dim] and scaled `numbers` [N, D] to logits [N, labels]."""

import importlib

import keras

from freshrank.errors import InputError, error_summary
from freshrank.spec import Model
from freshrank_models.networks.cross import Cross, CrossV2, DeepAndCross
from freshrank_models.networks.deep import Deep
from freshrank_models.networks.ple import ProgressiveLayeredExtraction


def build_network(model: Model, labels: int) -> keras.layers.Layer | None:
    """Build the spec's network. Return None for `wide`, which is the ranker's linear part alone."""
    match model.kind:
        case "wide":
            return None
        case "wide_deep":
            return Deep(model.hidden, labels)
        case "dcn":
            return DeepAndCross([Cross() for _ in range(model.cross_layers)], model.hidden, labels)
        case "dcn_v2":
            return DeepAndCross([CrossV2(model.rank) for _ in range(model.cross_layers)], model.hidden, labels)
        case "ple":
            return ProgressiveLayeredExtraction(model.hidden, model.experts, labels)
        case "custom":
            return _custom(str(model.network), labels)


def _custom(path: str, labels: int) -> keras.layers.Layer:
    module, _, name = path.partition(":")
    try:
        network = getattr(importlib.import_module(module), name)(labels=labels)
    except Exception as error:
        raise InputError(
            f"model.network: {path}(labels={labels}) failed: {error_summary(error)}. Correct it."
        ) from error
    if not isinstance(network, keras.layers.Layer):
        raise InputError(f"model.network: {path} must be a Keras layer or model, got {type(network).__name__}.")
    return network
