"""The cache strategies, a file for each method. A strategy holds no tensors and knows no model."""
