"""A run's settings, typed and checked. Nothing here imports Hydra or torch."""
