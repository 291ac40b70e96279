"""The private state of MONAI's random intensity transforms."""

from operator import attrgetter

drawn_offset, inner_shifter = attrgetter("_offset"), attrgetter("_shifter")  # of RandShiftIntensity
drawn_coefficients = attrgetter("_coeff")  # of RandBiasField
