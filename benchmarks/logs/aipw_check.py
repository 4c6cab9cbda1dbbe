"""The study's AIPW against DoubleML's, on the same folds. It needs the package `doubleml`."""

import doubleml
import numpy as np

from benchmarks.common import save
from benchmarks.logs.aipw import FOLDS, LOGISTIC, RIDGE, aipw, design
from tests.logs.families import Customers


def main() -> None:
    frame, layout, *_ = Customers(world=100).case(0)
    inputs, units = design(frame[layout["features"]]), np.arange(len(frame))
    actions, rewards = (frame.action == "email").to_numpy(int), frame.reward.to_numpy()
    ours = aipw(inputs, actions, rewards, np.tile([0, 1], (len(frame), 1)), units)["value"]
    data = doubleml.DoubleMLData.from_arrays(inputs, rewards, actions)
    model = doubleml.DoubleMLAPO(
        data, RIDGE, LOGISTIC, treatment_level=1, draw_sample_splitting=False
    )
    model.set_sample_splitting(list(FOLDS.split(inputs, groups=units)))
    theirs = [model.fit().coef[0], *model.confint().iloc[0]]
    gap = np.abs(np.subtract(ours, theirs)).max()
    save("logs_aipw_check", {"ours": ours, "doubleml": theirs, "gap": gap}, {"equal": gap < 1e-4})


if __name__ == "__main__":
    main()
