"""`quantize --tune`: quantizing a model's matrices in turn, while the model runs.

Each batch goes through the network twice over, in a float stream and in a quantized stream.
`streams` pauses both at every product with a weight. From their `sums`, `refit` finds the matrix
that best gives the float stream's output from the quantized stream's input. `targets` encodes that
in the output's type, and the quantized stream goes on with the result. `tuner` drives it all.
"""
