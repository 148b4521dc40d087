"""Running the loops, as Ray actors or in one process. Only this package imports Ray."""
