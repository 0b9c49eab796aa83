"""Lists of classes, in the forms that tools and people write. Start at `files.py`."""

from maskwright.datasets.classes.class_files.entries import Entry, parse_color, without_ignore_line
from maskwright.datasets.classes.class_files.files import may_list_classes, read_class_file, side_files

__all__ = ["Entry", "may_list_classes", "parse_color", "read_class_file", "side_files", "without_ignore_line"]
