"""Simulated nodes, generated traffic and benchmarks."""
