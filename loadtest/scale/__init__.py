"""What one gateway process does with many streams, sessions, nodes, bytes and minutes."""
