"""Trains an EAGLE-3, DFlash or DSpark drafter for a model."""
