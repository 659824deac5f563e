"""Benchmarks of Sunward, compared with other schedulers where possible. See docs/design/performance.md."""
