"""The mixture-of-experts operations."""
