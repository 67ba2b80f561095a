"""From a source and options to a plan of the output: converting, selecting, choosing types.

Nothing here reads or writes a model's values, but for the samples that a budget tries.
"""
