"""Cache-safe mode: turns a client's small edits of its prompt into appends. No I/O."""
