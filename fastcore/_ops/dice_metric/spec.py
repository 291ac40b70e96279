"""The kinds of prediction that the Dice metric's backends count."""

# A prediction is one mask per class (nonzero is true), one channel of class indices, logits to threshold at 0, or
# logits to take the argmax of.
MASKS, INDICES, THRESHOLD, ARGMAX = range(4)
