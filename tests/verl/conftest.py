import socket

import pytest

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    raise pytest.UsageError("verl must not reach the network here. Run these tests with `make verl-check`.")
