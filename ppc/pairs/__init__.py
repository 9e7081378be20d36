"""Make a steering pair: train it against a classifier, or quote labelled examples."""

from ppc.pairs.training import train_pair as train_pair

REVISION = 2  # raise it when training changes, so that stored results are not reused
