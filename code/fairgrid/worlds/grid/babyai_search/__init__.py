"""Shortest wins of BabyAI missions: A* over the exact dynamics, with a relaxed-problem heuristic."""
