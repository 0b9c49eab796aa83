"""Writing XML."""

import re
from pathlib import Path
from xml.etree import ElementTree

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write_xml(path: Path, root: ElementTree.Element) -> None:
    """A character that XML cannot hold becomes a space."""
    ElementTree.indent(root)
    path.write_text(_NOT_IN_XML.sub(" ", ElementTree.tostring(root, "unicode")), "utf-8")
