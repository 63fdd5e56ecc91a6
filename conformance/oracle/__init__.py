"""What each operation means, in plain NumPy. Nothing here imports the library under test."""
