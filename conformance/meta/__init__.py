"""The suite checks itself: its oracles, its harness, its tolerances and its reach."""
