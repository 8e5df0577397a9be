"""The inputs and outputs of singing models."""
