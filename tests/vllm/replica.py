"""One of two offline data-parallel replicas. Its arguments are the model's folder and the publisher's name."""

import os
import sys
import time
from pathlib import Path

from devsafe.integrations.vllm import sync, verify
from tests.vllm.engines import Offline

if __name__ == "__main__":
    folder, name, rank = Path(sys.argv[1]), sys.argv[2], int(os.environ["VLLM_DP_RANK"])
    engine = Offline(folder, experts="whole")
    engine.start()
    for _ in range(3):
        engine.cached_tokens()
        time.sleep(rank)  # The trainer publishes meanwhile.
        version = sync(engine.llm, name)
    assert verify(engine.llm, name) == version
    engine.call("save_parameters", str(folder))
    (folder / f"version-{rank}").write_text(str(version))
    engine.__exit__()
