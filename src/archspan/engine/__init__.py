"""Builds a job's stages on its ranks, and runs one step on them."""
