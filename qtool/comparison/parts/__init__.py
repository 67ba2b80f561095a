"""Faults in a part of a tensor, which sums over the whole of it hide.

The measuring pass sums the error of each row and column, and `lines` picks those whose error the
rest of the tensor does not explain. Only they are read again: `precision` asks whether a coarse
step could explain them, `feedback` whether they make up for the rounding of other lines, and
`moves` whether they are A's own lines in other places.
"""
