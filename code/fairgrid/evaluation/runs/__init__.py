"""Evaluation runs: the request loop, the run directory and its logs, and replay."""
