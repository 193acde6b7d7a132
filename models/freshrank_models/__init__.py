"""The TensorFlow side: input pipeline, embedding table, networks, training step and export."""

import os

# Otherwise the first process takes all of every GPU's memory, whether it trains or only scores.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
