"""What the package writes to disk: folders, their manifests and locks, and files of arrays."""
