"""Keeps gateway processes in step: workers over Unix sockets, replicas over Redis."""
