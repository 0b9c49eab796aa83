"""Files of volumes, and their geometry."""
