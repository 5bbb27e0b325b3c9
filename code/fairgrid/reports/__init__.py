"""Figures, tables and pages from run logs."""
