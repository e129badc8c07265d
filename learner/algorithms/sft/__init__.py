"""Supervised fine-tuning, alone or mixed into another algorithm."""
