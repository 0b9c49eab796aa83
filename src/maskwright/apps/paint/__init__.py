"""The painting page and its server."""
