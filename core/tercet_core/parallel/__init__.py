"""Tensor parallelism: one worker as several processes, its ranks. Rank 0 schedules, and the others follow."""
