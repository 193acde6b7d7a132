"""Compares each day of logs with recent ones, before anything learns from it."""
