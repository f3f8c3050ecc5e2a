"""For notebook 04: unfinished copies, and a gradient norm that diverges."""
