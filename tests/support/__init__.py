"""Real processes and raw stubs for the tests and benchmarks."""
