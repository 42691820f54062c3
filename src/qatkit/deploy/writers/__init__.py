"""A folder for each file format, and what their writers share."""
