"""The machine under test: its driver, memory, clocks and limits. Nothing here knows of rows."""
