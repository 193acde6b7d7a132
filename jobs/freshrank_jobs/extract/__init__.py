"""The Spark job that turns logs into records, and the readers that `predict`, `init` and `check` share with it."""
