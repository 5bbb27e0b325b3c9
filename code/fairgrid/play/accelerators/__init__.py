"""Exact tabular envs for JAX and PyTorch: each step is a lookup in the graph of all states."""
