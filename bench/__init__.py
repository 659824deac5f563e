"""Measures Sunward, beside its peers where it has any. See docs/design/performance.md."""
