import os
import socket

import pytest

if [name for _, name in socket.if_nameindex()] != ["lo"] or "SGLANG_HOST_IP" not in os.environ:
    raise pytest.UsageError(
        "SGLang must not reach the network here. Run these tests with `make sglang-check`."
    )
