"""One module of checks per topic. Every module here is found, and no check may ask whether it is simulated."""
