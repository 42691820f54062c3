"""Running a plan on the user's own module: the engine that holds it, the runner that plays it, and its handlers."""
