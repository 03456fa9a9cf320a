"""Device operations. Each has a Triton kernel, and a form in Numba or torch that is the CPU path and its oracle."""
