"""Shares a call's scratch buffer among the arrays that its kernels need."""

from jax_scan._backends.cuda.core.program import Value, address
from jax_scan._backends.cuda.core.sizes import LINE_BYTES, ceil_div, round_up


class Scratch:
    """Lays arrays out in the scratch buffer, each from the start of a cache line."""

    def __init__(self, buffer: int, rows: Value) -> None:
        self.buffer, self.rows = buffer, rows
        self.used: Value = rows * 0
        self.per_row = 0  # bounds `used` for any number of rows, of at most the planned length

    def take(self, planned_row_bytes: int, row_bytes: Value | int | None = None) -> Value:
        """Returns the address of an array with so many bytes for each row."""
        start = address(self.buffer) + self.used
        row_bytes = planned_row_bytes if row_bytes is None else row_bytes
        self.used += ceil_div(self.rows * row_bytes, LINE_BYTES) * LINE_BYTES
        self.per_row += round_up(planned_row_bytes, LINE_BYTES)
        return start
