"""What counts as a fault, in plain values. Nothing here imports torch."""
