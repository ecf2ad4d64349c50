"""One module for each destination and each set of metric names."""
