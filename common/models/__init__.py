"""A transformers model and its LoRA adapter, built in the same way by the learner and by the engines.

Everything here imports torch, so the reward worker and the command line must not import it.
"""
