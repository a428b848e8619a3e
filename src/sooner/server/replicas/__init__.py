"""Several copies of the server behind one address."""
