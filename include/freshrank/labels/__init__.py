"""What a model learns to predict: the kinds of label, and the metrics that judge them."""

# A record has this in place of a label's value where the logs have a null.
UNKNOWN_LABEL = 2
