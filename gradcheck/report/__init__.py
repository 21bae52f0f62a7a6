"""Rendering: one module for each format."""

__all__ = [
    "changes",
    "files",
    "fuzz",
    "json",
    "merge",
    "reduction",
    "reproducer",
    "summary",
    "terminal",
    "text",
]
