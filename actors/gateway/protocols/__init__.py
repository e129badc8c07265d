"""The three chat protocols. Each subclasses `Body` in `body.py`: a request that can write its answer."""
