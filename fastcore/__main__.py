import io
import sys

from fastcore.cli import main

if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.argv[1:2] != ["run"]:  # a script keeps its own streams
        sys.stdout.reconfigure(errors="backslashreplace")  # a data set's name may not fit the console's encoding
    raise SystemExit(main())
