"""Trains and evaluates one plan: in one process or on several workers, and from a checkpoint after a failure."""
