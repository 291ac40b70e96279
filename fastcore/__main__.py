import io
import sys

from fastcore.cli import main

if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a data set's name may not fit the console's encoding
    raise SystemExit(main())
