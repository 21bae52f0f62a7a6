"""One adapter per engine, each written against the same contract as a user's backend.

An adapter works around calling conventions, never around wrong answers. It raises NotImplementedError
only where the engine says that it lacks something, or has no way to be asked.
"""

__all__ = ["frameworks"]
