"""Learning curves read from run directories, their grouping, and their statistics."""
