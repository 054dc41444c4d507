"""The stored format, and the folder that holds one run."""
