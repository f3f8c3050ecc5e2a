"""What the notebooks import: workers, small models and the plot style."""
