"""The Tacotron 2 recipe, from text to mel spectrograms."""
