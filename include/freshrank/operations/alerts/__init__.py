"""Tells the on-call engineer of each trouble once, and again when it is over."""
