"""The conformance suite: NumPy oracles, golden vectors, and the cases that every back end must pass."""
