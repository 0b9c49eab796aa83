"""The one tiler, which the kit and the product share."""
