"""Oracle demonstrations as a dataset for supervised fine-tuning."""
