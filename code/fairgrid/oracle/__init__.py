"""Exact distances, values and advantages."""
