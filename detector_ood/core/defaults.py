"""Defaults that the command's help shows, and that therefore must not wait for torch."""

DEFAULT_RATE = 0.05
