"""The explorer, for `bench/run explore`."""

from verify.explorer.__main__ import main

if __name__ == "__main__":
    raise SystemExit(main())
