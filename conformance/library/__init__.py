"""Tests of pykvcore as a Python library: interop, streams, errors, lifetimes and packaging."""
