"""Missions: the win conditions of BabyAI, Fetch, GoToDoor and similar envs."""
