"""Quantizing: choosing scales and zero points for real values, and rounding the values to codes.

`encoding.encode` is the way in. It gives a lazy array, so nothing is computed until that is read.

- GGML's types go through `blocks`, which finds each type's encoder in its table `ENCODERS`.
- For every other type, `fitter` chooses the scales with one of `minmax`, `mse` and `calibrated`.
- `moments` holds what calibration measured of a matrix's inputs, and `cost` predicts from that
  how much the rounding errors will change a model's output.
"""
