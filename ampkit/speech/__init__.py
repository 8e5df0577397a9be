"""Corpora, text and synthesis for speech recipes, independent of the model."""
