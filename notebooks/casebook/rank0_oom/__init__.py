"""For notebook 05: every rank loads onto GPU 0."""
