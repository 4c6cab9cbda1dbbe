"""What surrounds training: its gradients, its other calls, and surviving kills."""
