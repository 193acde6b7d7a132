"""The TensorFlow code: the input pipeline, the embedding table, the networks, the training step and the export."""

import os

# Otherwise the first process takes all of every GPU's memory, whether it trains or only scores.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
# An op is too short to share among cores. Each core works on rows of its own instead, in training and in scoring.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
