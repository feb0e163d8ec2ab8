"""Layers. Each sees flat rows [T, H] and a context, and between blocks the rows are split over the tp ranks.

Shape letters: T rows (tokens), H hidden, N heads, D head size, V vocabulary.
"""
