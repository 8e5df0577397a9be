"""Console, figures and TensorBoard."""
