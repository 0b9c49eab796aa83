"""Starting several processes, joining them, and ending all soon after one fails."""
