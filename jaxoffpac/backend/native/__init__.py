"""A loop of small steps as one function of machine code, for CPUs.

XLA runs a step as dozens of kernels, each of which takes longer to start than to finish. This
compiles the same traced step with LLVM instead. It knows only common operations, and leaves any
other program to XLA. `loop.py` takes a step through these in turn:

1. `programs` flattens its jaxpr, and `stages` sets aside what does not wait for the carry.
2. `products` lays out its matrix products. `rewrites` puts other operations in simpler terms.
3. `compiler` walks the operations. Each becomes a `Tensor`, a recipe for its elements, with the
   help of `fusing`, `views`, `reductions`, `indexing` and `keys`. `memory` stores some of them.
4. `code` holds the LLVM text, and `linking` makes it a function that XLA can call.

A new operation goes in `rewrites` if it can be written in `jax.numpy` with those that are there, in
`elementary` if it is a function of one float, and in `arithmetic` if it is an LLVM instruction.
"""
