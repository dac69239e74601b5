"""Finding where a bias lives, and patching it."""
