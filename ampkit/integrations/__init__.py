"""The guard in other trainers. Each module imports its framework, and nothing imports it."""
