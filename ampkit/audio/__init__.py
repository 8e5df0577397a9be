"""Audio files and the WORLD vocoder. Private."""
