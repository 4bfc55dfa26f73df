"""`python -m jaxtap`."""

from jaxtap._command.main import main

if __name__ == "__main__":
    main()
