"""Checks the simulator against real routers on real llama.cpp servers."""
