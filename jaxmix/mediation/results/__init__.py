"""What a fit shows: tables, the summary, plots and the sensitivity analysis."""
