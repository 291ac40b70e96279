"""The implementations of each op. `dice` and `adam` say what a backend is given; `select` picks one."""
