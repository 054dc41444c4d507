"""The ways to split training over the workers. `base.py` says what a step needs of each."""
