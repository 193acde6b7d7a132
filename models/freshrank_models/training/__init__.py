"""Training and scoring: the step, the passes, how a run starts, and checkpoints."""
