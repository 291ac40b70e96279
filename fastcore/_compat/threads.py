"""Python's own calls for a thread that `threading` does not list, and for a look at another thread's stack."""

import _thread
import sys

start_unlisted_thread = _thread.start_new_thread
current_frames = sys._current_frames
