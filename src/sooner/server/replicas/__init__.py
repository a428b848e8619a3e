"""Several copies of the server on Ray Serve, behind one address."""
