"""On-policy distillation, alone or added to the advantage of rewards."""
