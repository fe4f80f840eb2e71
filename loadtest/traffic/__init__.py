"""Generated traffic of coding agents."""
