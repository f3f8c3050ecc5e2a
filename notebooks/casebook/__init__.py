"""What the notebooks import: workers, small models and the plot style."""

import gc

# The notebooks start dozens of processes, whose imports run a fifth faster with fewer collections.
gc.set_threshold(200_000)
