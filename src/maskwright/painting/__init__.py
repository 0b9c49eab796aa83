"""The painting page, and the server behind it."""
