"""For notebook 07: bugs of the same kinds in current releases."""
