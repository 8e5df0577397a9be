"""Text normalisation, and the conversion of text to characters or phonemes."""
