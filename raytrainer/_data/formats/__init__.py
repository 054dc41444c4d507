"""Readers for the file formats. `base.DataFile` is their base class, and `registry.FORMATS` lists them."""
