"""Thresholds that a verdict applies and its plot draws."""

LEAST_COVERAGE = 0.5  # of the answers, for a rating to count; also the least parse rate
LOCKED = 0.5  # the alignment at which a spectral run has locked in
