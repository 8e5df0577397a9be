"""Explaining and healing faults, and the periodic checks for those that fail no step."""
