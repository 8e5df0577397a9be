"""Audio files, mel spectrograms and the WORLD vocoder."""
