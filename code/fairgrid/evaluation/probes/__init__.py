"""Single-turn questions with exact answers, which separate perception errors from planning errors."""
