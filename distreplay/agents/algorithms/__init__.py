"""The algorithms: `NAME.py` has an agent, `NAME_settings.py` its settings (with no torch), and `registry` lists all."""
