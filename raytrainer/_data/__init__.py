"""Data sources, the order of rows, and the loader."""
