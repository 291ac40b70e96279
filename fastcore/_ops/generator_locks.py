"""Two threads that both read a shared generator's state before either wrote it back would draw the same values."""

import os
import threading

_locks: dict[int, threading.Lock] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)


def lock_of(generator: object) -> threading.Lock:
    return _locks.setdefault(id(generator) % 61, threading.Lock())
