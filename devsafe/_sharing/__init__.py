"""Parcels: a snapshot, the transport that carries it, and how long it lives."""
