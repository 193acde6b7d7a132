"""Scores files of raw rows."""
