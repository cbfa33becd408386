"""Convolution, pooling and matrix products, with custom lowerings for the CPU."""
