"""Benchmarks beside other runtimes."""
