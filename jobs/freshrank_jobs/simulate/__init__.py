"""Generated logs. Each row carries its true probabilities, so the best possible AUC is known."""
