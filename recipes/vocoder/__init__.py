"""A source-filter neural vocoder, for speech and for singing."""
