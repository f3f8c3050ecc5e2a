"""For notebook 06: all five bugs in one GRPO job."""
