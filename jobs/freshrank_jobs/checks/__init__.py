"""Checks of the rows that extraction reads, and of what a spec's SQL makes of them."""
