"""A backtest over past days, with the production stages, in storage of its own."""
