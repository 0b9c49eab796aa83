"""From a folder as it came out of a labelling tool to a Catalog. `catalog.py` has the order of the steps."""
