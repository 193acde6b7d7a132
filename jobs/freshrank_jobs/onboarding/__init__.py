"""Drafts a spec from a team's logs, and checks that a spec and the services work before the first run."""
