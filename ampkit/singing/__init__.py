"""Singing corpora: scores, labels, questions and their repair. Private."""
