"""The demo: the real gateway and pool, with simulated nodes and generated agents."""
