"""The dashboard: plain files with no build step, which load nothing from outside."""
