"""The fast path's numba kernels. They compute in fp32, whatever the precision of the matmuls."""
