"""Rendering: one module for each format."""
