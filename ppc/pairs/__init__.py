"""Train a steering pair to lower a classifier's score, instead of imitating two texts."""

from ppc.pairs.job import PairTrainingJob as PairTrainingJob
from ppc.pairs.job import train_pair as train_pair

REVISION = 2  # raise it when training changes, so that stored results are not reused
