"""Images, kept apart from their rows and compressed. The rows hold references to them."""
