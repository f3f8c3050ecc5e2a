"""Versioned weights in shared memory. `_channel` states the protocol."""
