"""Keeps a comparator on the mergesort."""


def keyless(less):
    """The same order, in a form from which no key is extracted."""
    return lambda a, b: less(a, b).astype("int32") > 0
