"""`python -m rapt` is the `rapt` command."""

from rapt.cli import main

if __name__ == "__main__":
    main()
