"""Checks of what a spec's SQL makes of the logs."""
