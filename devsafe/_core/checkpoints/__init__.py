"""Loading a checkpoint onto one device."""
