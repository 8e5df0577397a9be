"""Speech corpora and text. Private."""
