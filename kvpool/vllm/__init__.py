"""The pool's adapter for vLLM. `connector`, `tier` and `cpu` import vLLM; the rest do not."""
