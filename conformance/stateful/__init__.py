"""A seeded imitation of an inference engine, checked against the oracles."""
