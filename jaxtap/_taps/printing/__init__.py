"""Tables of sites, for a terminal and for a notebook."""
