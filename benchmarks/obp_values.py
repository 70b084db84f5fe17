"""Prints the Open Bandit Pipeline's estimates for the arrays in a file. It runs in that library's own environment."""

import json
import sys

import numpy as np
from obp import ope

with np.load(sys.argv[1]) as arrays:
    rounds = dict(arrays)
estimators = {
    "ips": ope.InverseProbabilityWeighting(),
    "snips": ope.SelfNormalizedInverseProbabilityWeighting(),
    "doubly_robust": ope.DoublyRobust(),
}
print(json.dumps({name: float(each.estimate_policy_value(**rounds)) for name, each in estimators.items()}))
