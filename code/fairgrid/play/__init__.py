"""Gymnasium, JAX, PyTorch and text environments over frozen tasks."""
