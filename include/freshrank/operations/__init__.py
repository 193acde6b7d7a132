"""Keeps a pipeline running unattended, with alerts, forecasts and retention."""
