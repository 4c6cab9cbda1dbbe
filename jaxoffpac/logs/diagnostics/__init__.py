"""From scores and nuisances to findings: the reasons to widen an interval or to distrust it."""
