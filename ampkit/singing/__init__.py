"""Singing code that depends on no model: scores, labels, corpora, features and synthesis."""
