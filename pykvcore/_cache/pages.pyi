"""Views of the fields in pages of records. Only compiled modules use it."""
