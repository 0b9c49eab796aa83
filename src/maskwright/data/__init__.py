"""A folder or a spec to a Catalog. No torch."""
