"""The process that starts, schedules, supervises and saves a run."""
