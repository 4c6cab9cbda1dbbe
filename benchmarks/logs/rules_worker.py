"""Fits EconML's policy trees for logs/rules.py, and replaces each log's file with their actions."""

import sys
import warnings

import numpy as np
from econml.policy import DRPolicyTree
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

BOOSTED = {
    "model_regression": HistGradientBoostingRegressor(max_iter=60, max_leaf_nodes=10),
    "model_propensity": make_pipeline(StandardScaler(), LogisticRegression()),
    "min_propensity": 0.02,
    "cv": 5,
}
SETTINGS = {
    "EconML, defaults": {},
    "EconML, boosted": BOOSTED,
    "EconML, boosted, all rows for the splits": BOOSTED | {"honest": False},
}

warnings.simplefilter("ignore")
for path in sys.argv[1:]:
    log, actions = dict(np.load(path)), {}
    for name, settings in SETTINGS.items():
        tree = DRPolicyTree(max_depth=2, random_state=0, **settings)
        actions[name] = tree.fit(log["y"], log["t"], X=log["x"]).predict(log["fresh"])
    np.savez(path, **actions)
