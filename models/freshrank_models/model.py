"""What every model has: an embedding table, named weights, a loss made from its labels, and signatures to export.

Checkpoints, exports and the optimiser all find a weight by its name, which is its path of attributes, such as
`network/stack/steps/0/kernel`. So a new head or tower gets new names, and cannot move a stored weight.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from freshrank import spec
from freshrank.labels.kinds import labels_named, row_losses
from freshrank.records.schema import Schema
from freshrank_models.embedding.lookup import Lookup
from freshrank_models.embedding.table import FloatTable, Int8Table, KeyMap
from freshrank_models.inputs.batch import Inputs, TrainingBatch
from freshrank_models.serving.encoders import RequestEncoder

Dropout = Callable[[tf.Tensor], tf.Tensor]


class Model(ABC):
    """A model starts with an empty table. Training loads rows for each pass, and `checkpoint.load` loads all.

    To give a subclass a weight, assign a variable, a `tf.Module` or a built Keras layer to a public attribute, alone or
    in a list or a dict. It is then trained, stored and exported.
    """

    def __init__(self, schema: Schema, architecture: spec.Model) -> None:
        self.schema, self.architecture, self.labels = schema, architecture, labels_named(schema.labels)
        self.row_width = architecture.vector_width + len(self.labels)
        self.key_map = KeyMap(schema.fields, np.empty(0, np.int64))
        no_rows = np.empty((0, self.row_width), np.float32)
        self.table: FloatTable | Int8Table = FloatTable(no_rows, architecture.vector_width)

    @property
    def weights(self) -> dict[str, tf.Variable]:
        """All variables except the embedding table, by name."""
        return {name: _unwrapped(weight) for name, weight in self._named().items()}

    @property
    def trainable_weights(self) -> dict[str, tf.Variable]:
        return {name: _unwrapped(weight) for name, weight in self._named().items() if weight.trainable}

    @abstractmethod
    def logits(
        self,
        inputs: Inputs,
        vectors: tf.Tensor,
        wide: tf.Tensor,
        dropout: Dropout | None = None,
        lookup: Lookup = Lookup(),
    ) -> tf.Tensor:
        """Map inputs and their rows of the table to logits of shape [N, labels]. Only training gives a `dropout`."""

    @abstractmethod
    def scores(self, inputs: Inputs) -> tf.Tensor:
        """Return the outputs that callers get, of shape [N, labels]."""

    def outputs(self, logits: tf.Tensor) -> tf.Tensor:
        columns = zip(self.labels, tf.unstack(logits, axis=1), strict=True)
        return tf.stack([label.output(column, tf) for label, column in columns], 1)

    def loss(
        self, batch: TrainingBatch, vectors: tf.Tensor, wide: tf.Tensor, dropout: Dropout, lookup: Lookup
    ) -> tf.Tensor:
        """Sum the labels' losses over the batch, and add the penalties of the Keras layers."""
        logits = tf.unstack(self.logits(batch.inputs, vectors, wide, dropout, lookup), axis=1)
        losses = row_losses(self.labels, logits, tf.unstack(batch.labels, axis=1), batch.weights, tf)
        layers = (part for part in tf.nest.flatten(self._parts()) if isinstance(part, keras.Layer))
        # Keras adds regularisers to a mean loss, and this one is a sum.
        penalty = sum(tf.cast(loss, tf.float32) for layer in layers for loss in layer.losses)
        return tf.reduce_sum(losses) + penalty * tf.reduce_sum(batch.weights)

    def signatures(self, encoder: RequestEncoder) -> dict[str, Any]:
        """Trace the functions that an export offers, by name. Each maps raw values to an output for each label."""
        scores = tf.function(self.scores, autograph=False)

        def serve(signature: str, raw: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            return dict(
                zip(self.schema.labels, tf.unstack(scores(encoder.encode(signature, raw)), axis=1), strict=True)
            )

        return {
            signature: tf.function(partial(serve, signature), autograph=False).get_concrete_function(specs)
            for signature, specs in encoder.input_specs().items()
        }

    def _parts(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if name != "table" and not name.startswith("_")}

    def _named(self) -> dict[str, Any]:
        """A variable that several parts share is named once, after the first."""
        unique: dict[int, tuple[str, Any]] = {}
        for path, weight in _weights_in(self._parts()):
            unique.setdefault(id(weight), ("/".join(path), weight))
        return dict(unique.values())


def _weights_in(part: Any, path: tuple[str, ...] = (), above: tuple[int, ...] = ()) -> Iterator[tuple[Any, Any]]:
    """Yield each variable under a part, with its path. Keras's own names count all the layers that a process makes."""
    if isinstance(part, tf.Variable | keras.Variable):
        yield path, part
    elif id(part) not in above:
        children = _children(part).items()
        named = [pair for key, child in children for pair in _weights_in(child, (*path, str(key)), (*above, id(part)))]
        if isinstance(part, keras.Layer):  # Keep Keras's order, and number any variable that the layer keeps private.
            paths = {id(weight): name for name, weight in reversed(named)}
            named = [(paths.get(id(weight), (*path, str(at))), weight) for at, weight in enumerate(part.variables)]
        yield from named


def _children(part: Any) -> Mapping[Any, Any]:
    if isinstance(part, keras.Sequential | keras.Function):
        return dict(enumerate(part.layers))
    if isinstance(part, keras.Layer | tf.Module):
        return {
            name.lstrip("_"): child
            for name, child in vars(part).items()
            if not name.startswith("_") or isinstance(child, keras.Variable)
        }
    return part if isinstance(part, Mapping) else dict(enumerate(part)) if isinstance(part, list | tuple) else {}


def _unwrapped(weight: Any) -> tf.Variable:
    return weight.value if isinstance(weight, keras.Variable) else weight
