"""Local relaxation: L-BFGS, its preconditioner, and the scales that it works in."""
