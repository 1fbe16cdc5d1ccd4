"""The checkers of the promises, and the servers that they run on. Tests run them briefly, and benchmarks at length."""
