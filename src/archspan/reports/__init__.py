"""Reads what runs left behind, and compares them. Free of torch."""
