"""Fits a conversation to a template that would refuse it, or drop a part of it."""
