"""Reads data and makes predictions on a Ray cluster."""
