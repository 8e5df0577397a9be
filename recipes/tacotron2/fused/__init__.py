"""The fast path: whole sequences and whole layers, with hand-written backward passes.

A GPU is bound by kernel launches, so it gets as few torch operations as possible. A CPU is bound by
memory and by Python, so it gets numba kernels, which are in cpu/.
"""
