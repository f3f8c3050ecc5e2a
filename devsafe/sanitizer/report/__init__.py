"""Findings: their lines, their words, and the forms in which they are stored. Nothing here imports torch."""
