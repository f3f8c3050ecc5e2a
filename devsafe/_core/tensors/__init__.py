"""How tensors lie in a buffer, and how their bytes get there. `move`, `share`, `load` and the weights use it."""
