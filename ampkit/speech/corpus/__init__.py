"""Reading a corpus of transcripts and audio into checked clips with cached mels."""
