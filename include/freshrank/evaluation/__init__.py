"""Metrics, and the gate that judges a candidate by them. Nothing here uses state or a client."""
