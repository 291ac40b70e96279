"""The kinds of prediction that the Dice metric's backends count."""

# How a prediction is read: as nonzero masks, as class indices, or as logits for a sigmoid or a softmax.
MASKS, INDICES, THRESHOLD, ARGMAX = range(4)
