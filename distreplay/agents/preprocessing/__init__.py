"""From stored observations to a network's inputs."""
