"""What is built around the library: the command line, the pytest plugin, the magics and the hardware checks."""
