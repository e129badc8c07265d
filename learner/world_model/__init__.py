"""Training the world model beside the language model. Start at `trainer.py`."""
