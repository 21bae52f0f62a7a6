"""Resizing, and sampling at computed positions."""
