"""`find_nan`: where a NaN began."""
