"""What the learner and the generators agree on to move weights. Nothing here imports torch."""
