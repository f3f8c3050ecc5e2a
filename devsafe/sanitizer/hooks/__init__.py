"""Watches torch, and tells the rules what a program does."""
