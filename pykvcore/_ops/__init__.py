"""The operations on caches: copies, token reads and writes, and attention."""
