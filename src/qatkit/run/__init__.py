"""Playing a plan on the user's own module."""
