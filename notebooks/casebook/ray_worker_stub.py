"""What Ray starts in place of a worker. It asks forked_workers for the real one, and lasts as long as that."""

import json
import os
import socket
import sys

address, *arguments = sys.argv[1:]
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(address)
    connection.sendall(json.dumps([arguments, dict(os.environ)]).encode() + b"\n")
    connection.recv(1)
