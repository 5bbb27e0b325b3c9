"""Policies, runs, probes, trajectory files and statistics."""
