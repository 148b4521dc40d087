"""The built-in tasks, and scripted policies for them."""
