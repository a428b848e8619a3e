"""Drafters that run a network: draft models, EAGLE-3, DFlash and DSpark."""
