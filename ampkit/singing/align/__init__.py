"""Aligning a song's phoneme labels with the notes of its score."""
