"""Device operations. Each has a Triton kernel and one batched torch form, which is the CPU path and its oracle."""
