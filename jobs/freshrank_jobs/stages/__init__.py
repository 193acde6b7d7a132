"""The stages of a run. Each is a function that publishes something and returns its name; `runner` gives them a CLI."""
