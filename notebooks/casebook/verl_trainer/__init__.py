"""For notebook 08: verl's own trainer, and its offload of uneven shards."""
