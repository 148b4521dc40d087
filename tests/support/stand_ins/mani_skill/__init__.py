"""A stand-in for ManiSkill 3.0.1, after its `sapien_env.py`. Unlike the real one, it has a GPU backend here."""
