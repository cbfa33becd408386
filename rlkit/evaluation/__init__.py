"""Evaluation of a policy on full episodes, with attacks and published baselines."""
