"""`compare`: where two sets of values part."""
