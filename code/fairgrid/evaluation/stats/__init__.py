"""Confidence intervals over task clusters and training seeds."""
