"""The private state that MONAI's `RandZoom` draws into."""

from operator import attrgetter

drawn_zoom = attrgetter("_zoom")  # one factor for each spatial axis
