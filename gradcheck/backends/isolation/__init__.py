"""Running a backend in a process that may die.

    caller ── supervisor ── worker or command ── the backend's own children

`protocol` is what the caller and the backend say, and `channel` pairs each answer with its request. `process`
is the caller's handle on the other two, and `driver` asks them and replaces them when they die. `supervisor`
enforces the memory limit and leaves no process behind.

`command` starts a program in any language. `remote` starts a Python backend, in `launcher` and `worker`.
"""

__all__ = ["launcher", "process", "protocol"]
