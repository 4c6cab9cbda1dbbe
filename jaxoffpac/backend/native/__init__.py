"""A loop of small steps as one function of machine code, for CPUs.

XLA runs a step as dozens of kernels, each of which takes longer to start than to finish. This
compiles the same traced step with LLVM instead. It knows only common operations, and leaves any
other program to XLA. Start at `loop.py`.
"""
