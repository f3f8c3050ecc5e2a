"""`torch.npu` and Ascend's software. ascend.py loads before torch does, so this file imports nothing."""
