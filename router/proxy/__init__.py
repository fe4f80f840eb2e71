"""The data port: one forwarding path from a client to a node and back."""
