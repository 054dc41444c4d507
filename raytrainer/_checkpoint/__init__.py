"""The stored format, a run's folder, retention, and the rules for what a resume accepts."""
