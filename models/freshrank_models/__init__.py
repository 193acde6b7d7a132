"""The TensorFlow side: input pipeline, embedding table, networks, training step and export."""
