"""Finds logs, reads them as Arrow tables, and converts their values. Nothing here needs Spark."""
