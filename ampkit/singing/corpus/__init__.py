"""From a folder of recordings to songs that are fit to train on."""
