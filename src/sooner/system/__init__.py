"""What Sooner needs of the operating system."""
