"""A generator's search in the learned world model. Start at `searcher.py`."""
