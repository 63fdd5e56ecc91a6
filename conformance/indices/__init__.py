"""Index types, and the operations on indices alone."""
