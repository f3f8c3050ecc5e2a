"""What every backend shares: one process's driver, with its devices, streams, memory and copies."""
