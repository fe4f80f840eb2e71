"""Starts the pool's back ends, and measures it on them."""
