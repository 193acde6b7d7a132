"""Runs the compiled training step on a machine that has an accelerator and no TensorFlow, beside PyTorch.

`prepare` needs freshrank. The other modules need only NumPy, JAX and, optionally, PyTorch.
"""
