"""A finished run as JSON, tables and a chart."""
