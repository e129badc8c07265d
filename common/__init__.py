"""What two roles must agree on. Internal.

Imports inside this package are relative, so that `rollstream` can load it under another name
when a user's own `common.py` comes first on the path.
"""
