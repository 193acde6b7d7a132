"""How samples reach a model: from records in training, and from raw values in serving."""
