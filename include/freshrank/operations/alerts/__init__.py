"""Tells the on-call engineer of each problem once, and again when it is over."""
