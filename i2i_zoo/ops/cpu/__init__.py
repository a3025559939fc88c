"""Forms of operators that are tuned for CPUs."""
