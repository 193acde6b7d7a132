"""The work of each stage that `freshrank.stages` declares. Each function publishes something and returns its name."""
