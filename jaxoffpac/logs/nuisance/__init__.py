"""From a log and its folds to cross-fitted Q-functions, propensities and visitation ratios."""
