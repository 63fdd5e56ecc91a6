"""Paged attention, the merging of its parts, and sparse block tables."""
