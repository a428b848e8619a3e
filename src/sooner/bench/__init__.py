"""Measurements of drafters on a user's own traffic."""
