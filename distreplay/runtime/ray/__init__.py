"""Starting or joining Ray, and placing and calling actors on it."""
