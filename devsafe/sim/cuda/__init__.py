"""`torch.cuda` and NVIDIA's software. nvml.py loads before torch does, so this file imports nothing."""
