"""Other projects' interfaces, served by Sooner's parts."""
