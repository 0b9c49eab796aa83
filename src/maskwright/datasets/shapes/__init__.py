"""Labels that are drawn shapes. Each format has a file here, and `formats.py` lists them."""
