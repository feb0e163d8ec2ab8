"""Boxes to and from files. Hub models and our checkpoints go through one reader, and nothing is ever a pickle."""
