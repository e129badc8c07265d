"""Rollstream and TRL, taking turns on the same cores with one config."""
