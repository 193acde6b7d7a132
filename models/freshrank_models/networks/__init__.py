"""The networks, and the ranker that joins one to the embedding table."""
