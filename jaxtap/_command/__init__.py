"""The command `python -m jaxtap`. `main.py` is the entry."""
