"""Formulas to terms, and terms to model matrices."""
