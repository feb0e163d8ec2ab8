"""Fused operations on plain tensors, without autograd.

A function in `name.py` is the definition, in plain PyTorch, and runs on CPU. On a GPU its twin of the same name in
`name_triton.py` runs instead; or, for a `hopper_kernel`, the one in `name_hopper.py` on that GPU alone. Arithmetic is
in fp32, whatever the tensors' dtype.

Shape letters: T rows (tokens), H hidden, I intermediate, N heads, D head size, V vocabulary.
"""
