"""The curriculum: sampling goes to the prompts whose groups still have signal.

`chooser.py` draws prompts by the pools. `review.py` works out how a step's groups change the pools, and
`Stepped` journals that change. `pools.py` is the state, which is part of the ledger.
"""
