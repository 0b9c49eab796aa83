"""What is held out, and whether a model has seen an image."""
