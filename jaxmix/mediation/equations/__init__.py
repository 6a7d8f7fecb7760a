"""The equations over numbered columns: their likelihood, estimates and effects, as pure functions."""
