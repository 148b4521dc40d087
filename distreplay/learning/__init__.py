"""The learner, and what makes its update fast."""
