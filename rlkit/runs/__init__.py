"""Run directories: their config, checkpoints, metrics and replay log."""
