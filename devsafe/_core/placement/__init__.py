"""Which device is mine: visibility masks, launchers and Ray."""
