"""The learned world model, as the learner and the generators both run it.

`view.py` is what it may see, `encoder.py` embeds those texts, and `network.py` predicts from them.
`learner/world_model/` trains it, and `actors/world_model/` searches in it. It always runs on the CPU.
"""

NETWORK, ENCODER = "world_model", "encoder"
"""Their names among the models of a version."""
