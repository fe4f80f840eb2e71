"""Measures what repair costs: in the gateway's CPU, and in the model's answers."""
