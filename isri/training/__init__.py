"""Training adapters on the engine."""
