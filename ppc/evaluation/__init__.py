"""Text classifiers, the toxicity benchmark, and the recall of a soft prompt."""
