"""Number formats, their files and their solvers, on plain tensors.

Shape letters: M matrices, N rows (outputs), K columns (inputs), G groups of columns that share a scale.
"""
