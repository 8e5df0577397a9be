"""Hydra's config groups, installed as `ampkit.conf`."""
