"""Real llama.cpp servers for tests and benchmarks. Needs the `dev` dependency group."""
