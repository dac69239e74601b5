"""Thresholds that a verdict applies and its plot draws."""

LEAST_COVERAGE = 0.5  # of the answers, for a rating to count; also the least parse rate
LEAST_SIZE_RATIO = 1.1  # of the largest model to the smallest, for a trend; a few added tokens make no other size
LOCKED = 0.5  # the alignment at which a spectral run has locked in
