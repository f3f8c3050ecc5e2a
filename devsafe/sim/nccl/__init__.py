"""NCCL, or HCCL on an NPU, as a backend of torch.distributed that gloo carries on loopback.

native/collectives.h is the backend that torch sees. It hands each call to a `group.Group`, which checks it
(`calls`), gives it to a `lane.Lane` to carry, and lands its results when the program waits for them.
"""
