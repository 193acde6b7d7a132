"""A pipeline's state: one SQL database for everything small, and blobs for records, checkpoints and exports."""
