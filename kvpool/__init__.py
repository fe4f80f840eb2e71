"""The shared KV-cache pool: metadata service, client, byte stores and engine adapters."""
