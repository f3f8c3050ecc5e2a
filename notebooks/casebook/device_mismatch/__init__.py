"""For notebook 03: a host tensor in the loss."""
