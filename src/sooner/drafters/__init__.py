"""Drafters guess what the model will say next. Subclass `Drafter` to write one."""
