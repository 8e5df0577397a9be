"""Datasets, batching, the feature cache and the validation split."""
