"""How the workers divide gradients, optimizer state and weights among them.

To add a mode, implement `base.Strategy` in a folder of its own, and return it from `choose.choose_strategy`.
"""
