"""The learner's side of teachers: checking them at the start, and the prompts that they read.

`actors/teacher.py` is the role, and `learner/algorithms/` has the loss.
"""
