"""The TensorFlow side: input pipeline, embedding table, networks, training step and export."""

from freshrank.startup import hiding

with hiding("matplotlib", "pandas", "scipy", "sklearn"):
    import keras  # noqa: F401
