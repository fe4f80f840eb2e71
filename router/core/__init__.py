"""Decisions as plain objects: no I/O, and time is an argument."""
