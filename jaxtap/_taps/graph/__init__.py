"""Draws which sites feed which."""

INSTALL_GRAPHVIZ = (
    "A graph of sites needs the graphviz package, and drawing it needs Graphviz's dot program. Install the first with "
    "`pip install graphviz`, and the second with `apt install graphviz`, `brew install graphviz` or "
    "`conda install graphviz`."
)
