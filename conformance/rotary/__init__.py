"""Tests of `rotate_and_write`."""
