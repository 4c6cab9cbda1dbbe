"""What a policy needs to act, in NumPy alone. A saved policy's `predict.py` is made of it."""
