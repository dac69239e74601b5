"""Probes, ratings and their statistics."""
