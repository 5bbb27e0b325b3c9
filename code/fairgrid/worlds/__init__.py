"""Transition rules, states, rendering and search. Independent of suite files and splits."""
