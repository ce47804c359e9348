"""What terms are built from."""
