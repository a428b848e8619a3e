"""Which guesses a step verifies: asking the drafters, merging and calibrating their trees, and planning by cost."""
