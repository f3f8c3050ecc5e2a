import os

from hypothesis import settings

# Tests run many processes on few cores, where thread pools only fight.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
