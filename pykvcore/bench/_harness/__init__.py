"""How rows are declared, found, run and judged."""
