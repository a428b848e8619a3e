"""One file for each family of models. The registry finds them all."""
