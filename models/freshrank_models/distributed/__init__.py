"""Devices, and training on several workers."""
