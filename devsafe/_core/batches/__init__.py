"""Moving a batch: find its tensors, carry them, rebuild it."""
