"""Adapters for external training frameworks, one module each."""
