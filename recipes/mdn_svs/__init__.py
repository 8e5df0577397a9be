"""A singing voice: Conv1dResnetMDN from score features to WORLD features."""
