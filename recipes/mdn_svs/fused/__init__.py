"""The fast path. Each part has a test against the plain path, in model.py and losses.py."""
