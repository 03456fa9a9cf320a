"""Models, kernels, pages, transfers and the step loop."""
