"""What every operation builds on: the native library, arrays, and the state of one call."""
