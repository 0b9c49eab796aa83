"""Starting processes, joining them, and ending all when one fails."""
