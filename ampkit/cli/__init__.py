"""The commands. Each has a module of its own."""
