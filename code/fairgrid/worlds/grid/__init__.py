"""MiniGrid worlds: a compiled engine that is tested against Farama's implementation."""
