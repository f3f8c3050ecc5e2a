"""The machine, its visibility masks and the order of its work. Nothing here imports torch."""
