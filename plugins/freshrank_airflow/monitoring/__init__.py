"""Watches runs: the alerts for failures and for a window at risk, and the links on a task's page."""
