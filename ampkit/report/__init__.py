"""Console, figures and TensorBoard. Private, apart from `ampkit.TensorBoardLogger`."""
