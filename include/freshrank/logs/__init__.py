"""Finds log files, and handles their compression, encoding and separators. Nothing here needs Spark."""
