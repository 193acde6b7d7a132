"""The `freshrank` command. Results go to standard output, progress to standard error, and logs to files."""
