"""The folder that `paint` writes, as a data set."""
