"""Vector envs, which workers and evaluators step: copies of a plain env, or a native one."""
