"""From a model's name and the options to a running engine."""
