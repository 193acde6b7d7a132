"""The stages of a run, and the command line, local stack and embedded server around them."""
