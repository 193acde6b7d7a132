"""What keeps a pipeline running unattended: alerts, forecasts and retention."""
