"""Why B differs from A.

`screen` picks suspects from what the measuring pass had in memory. For each, `search` tries every
fault of `fits` at every granularity, and every order of `orders`, on a window around the worst
element. The best is then undone over the whole tensor, and reported only if the error goes away.
"""
