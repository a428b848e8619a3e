"""Drafters that read the target's hidden states: EAGLE-3, DFlash with DDTree, and DSpark."""
