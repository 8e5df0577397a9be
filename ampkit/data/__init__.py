"""The feature cache and batching. Private."""
