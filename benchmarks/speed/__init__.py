"""The figures of docs/speed.md. Each is a ratio to its baseline in the same run."""
