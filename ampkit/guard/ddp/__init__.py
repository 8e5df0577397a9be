"""The guard on several ranks: DDP averages the gradients, and the ranks agree on a verdict."""
