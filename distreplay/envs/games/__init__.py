"""Following an env's own games beneath whatever changes their rewards or ends, so that scores are the env's own."""
