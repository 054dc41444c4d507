"""The public functions. They check their arguments and wire the other layers together."""
