"""From transcript lists and audio to clips that are fit to train on."""
