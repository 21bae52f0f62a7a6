"""Running a backend in a process that may die.

    caller ── supervisor ── worker or command ── the backend's own children

`process` is the caller's handle on the other two, and `resident` replaces them when they die. `supervisor`
enforces the memory limit and leaves no process behind.

For a Python backend, `remote` is the caller's end, `launcher` and `worker` are the other, and `wire` is what
they say. For a program in any language, `command` is the caller's end and `protocol` is what they say.
"""
