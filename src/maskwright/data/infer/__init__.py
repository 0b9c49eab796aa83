"""A folder to a DatasetSpec. All guessing about data is here."""
