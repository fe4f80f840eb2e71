"""The pool's agent for llama.cpp: a proxy beside one server that owns its slots."""
