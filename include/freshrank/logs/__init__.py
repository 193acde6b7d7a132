"""Log files as they come: their compression, encoding, separators and spelling. Nothing here needs Spark."""
