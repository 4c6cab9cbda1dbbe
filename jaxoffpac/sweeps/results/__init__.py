"""What a sweep found: labelled arrays, their statistics, plots and files, and the policies."""
