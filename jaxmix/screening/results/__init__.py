"""What a fit shows: its equation, selection path, rivals, summary, plots and best settings."""
