"""`torch.mps`."""
