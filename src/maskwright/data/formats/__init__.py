"""The readers of labels that are not plain masks. They guess nothing."""
