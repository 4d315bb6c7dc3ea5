"""The forms of the primitives, and the operations on arrays that every layer above uses."""
