"""The reasons for a worker to collate in line. None of them ends the run."""


class UnsuitableError(Exception):
    """`collate` does something that only the worker itself can do. The message goes on from "because"."""


class HelperLostError(Exception):
    """The helper has died, or doesn't answer. The message goes on from "the helper process"."""
