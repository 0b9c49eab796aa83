"""The torch modules that the families are built from. Their attribute names are the keys of saved weights."""
