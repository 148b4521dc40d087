"""The whole update as one compiled function on a CPU: tracing it, building it, and switching to it."""
