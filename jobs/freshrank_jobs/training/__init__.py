"""Runs the training of one plan: in one process or on several workers, and from a checkpoint after a failure."""
