"""What a model learns from: the kinds of feature, and the keys of their values."""
