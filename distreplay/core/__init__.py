"""What every layer uses. Nothing here loads torch or Ray."""
