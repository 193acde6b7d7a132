"""Backtests a spec over past days, with the production stages and in storage of its own."""
