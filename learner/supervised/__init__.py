"""Supervised examples: rows whose replies are given, so that nothing is sampled.

`examples.py` reads a row, `turns.py` finds the assistant's text in it, and `tokens.py` tokenises that. The
example is issued as a task like any prompt, and `arrivals.py` answers it inside the learner.
`learner/algorithms/` has the loss.
"""
