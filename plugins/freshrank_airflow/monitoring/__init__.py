"""Watches runs: the alerts for failures, and the links on a task's page."""
