"""Plots and pages, made from plain data."""
