"""From a folder as it came out of a labelling tool to a Catalog."""

from maskwright.readers.catalog import read_catalog
from maskwright.readers.comparison import read_mask_pairs
from maskwright.readers.listing import list_images

__all__ = ["list_images", "read_catalog", "read_mask_pairs"]
