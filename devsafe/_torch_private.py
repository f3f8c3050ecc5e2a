"""The library's only uses of private torch APIs. tests/library/test_torch_private.py watches each one."""
