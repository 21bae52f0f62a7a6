"""Running a backend in a process that may die.

    caller ── supervisor ── worker ── the backend's own children

`remote` is the caller's end and `process` its handle on the other two. `supervisor` enforces the memory
limit and leaves no process behind. `worker` calls the backend. `wire` is what they say to each other.
"""
