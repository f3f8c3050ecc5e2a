"""For notebook 01: weights that arrive as zeros."""
