"""UTAU's .ust and OpenUtau's .ustx."""
