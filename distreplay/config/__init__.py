"""The run config: its schema and its YAML reader."""
