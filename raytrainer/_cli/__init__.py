"""A job's flags, and the `raytrainer` command."""
