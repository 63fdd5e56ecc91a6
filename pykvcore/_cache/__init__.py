"""``KVCache``: what describes a paged cache, and how its heads are spread over ranks."""
