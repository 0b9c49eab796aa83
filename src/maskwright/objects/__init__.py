"""Instances: telling them apart in a mask of any size, and measuring them."""
