"""Builds the manual and the notebooks as web pages: `make site`."""
