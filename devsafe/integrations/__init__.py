"""Adapters for other frameworks, built on the public names alone. Each module imports its own framework."""
