"""What a gateway itself costs: beside its peers, and at scale."""
