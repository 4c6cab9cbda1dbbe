"""Doubly robust off-policy and two time-scale actor-critic in JAX."""

import lazy_loader as _lazy

# JAX takes seconds to load, during which the command line must already handle Ctrl-C.
__getattr__, __dir__, __all__ = _lazy.attach_stub(__name__, __file__)
