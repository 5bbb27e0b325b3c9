"""Policies: the built-in ones, user functions, endpoints and local models."""
