"""All that happens inside one process: devices, copies, batches and checkpoints."""
