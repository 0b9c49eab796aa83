"""Labels that are drawn shapes. Each format is a `ShapeFormat` in a file of its own, and `formats.py` lists them."""
