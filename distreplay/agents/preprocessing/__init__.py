"""Reading the leaves of an observation as images or as vectors."""
