"""Labelled results, their files, plots and reports."""
