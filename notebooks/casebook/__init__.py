"""What the notebooks import. Each case has a folder, and what they share is at the top."""

import gc

from casebook import kernel

# The notebooks start dozens of processes, whose imports run a fifth faster with fewer collections.
gc.set_threshold(200_000)
kernel.set_up()
