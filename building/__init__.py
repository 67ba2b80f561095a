"""Building the C kernels where no compiler is installed, and building wheels."""
