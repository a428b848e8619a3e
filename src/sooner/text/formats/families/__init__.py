"""One file for each family's format."""
