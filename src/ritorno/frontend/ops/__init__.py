"""Functions on Tensors, one topic to a file. Each returns the axis order and dtype that RETURNN does."""
