"""A run's files: checkpoints and their migrations, run.json, metrics and event files."""
