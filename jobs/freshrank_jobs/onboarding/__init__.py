"""For a team that is new: a spec drafted from its logs, and a look at whether a spec and the services work."""
