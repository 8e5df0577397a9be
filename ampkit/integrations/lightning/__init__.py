"""The guard in a Lightning `Trainer`."""

from ampkit.integrations.lightning.plugin import GuardedPrecision

__all__ = ["GuardedPrecision"]
