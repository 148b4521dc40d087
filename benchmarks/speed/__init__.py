"""What a part of a run costs."""
