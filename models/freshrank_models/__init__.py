"""The TensorFlow side: input pipeline, embedding table, networks, training step and export."""

import os

from freshrank.startup import hiding

# Otherwise the first process takes all of every GPU's memory, whether it trains or only scores.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

with hiding("matplotlib", "pandas", "scipy", "sklearn"):
    import keras  # noqa: F401
