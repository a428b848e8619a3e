"""Request options, noise and drawing tokens."""
