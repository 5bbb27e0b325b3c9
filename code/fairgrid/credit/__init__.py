"""Grading per-step credit, and the methods that it is compared with."""
