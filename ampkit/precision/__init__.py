"""Which precision a machine runs well, and how to enter it."""
