"""The networks that agents are built from."""
