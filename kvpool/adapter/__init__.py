"""What the vLLM and SGLang adapters share. Nothing here imports an engine."""
