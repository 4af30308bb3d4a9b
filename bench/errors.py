"""The one way a benchmark fails."""


class BenchError(Exception):
    """Something went wrong that would make a figure meaningless."""
