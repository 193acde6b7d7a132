"""The Spark job that turns logs into records. Arrow reads and converts the rows, and Spark evaluates the spec's SQL."""
