"""What a run shows: TensorBoard events, eval.csv and the progress line."""
