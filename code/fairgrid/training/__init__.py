"""Demonstrations, supervised fine-tuning and reinforcement learning."""
