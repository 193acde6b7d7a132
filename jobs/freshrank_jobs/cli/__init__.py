"""The `freshrank` command. Results go to standard output, progress to standard error, chatter to log files."""
