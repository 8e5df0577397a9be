"""The commands. Private: only their names and documented keys are supported."""
