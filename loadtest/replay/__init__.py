"""A deterministic simulation of a cluster, placed by the gateway's own objects or by a baseline."""
