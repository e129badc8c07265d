"""Measurements of episodes and of PriorZero. Run each as `python -m benchmarks.agents.<name>`."""
