"""The work behind `ampkit-audit`, `ampkit-check` and `ampkit-replay`."""
