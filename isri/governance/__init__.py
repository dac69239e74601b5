"""Corrections that a platform and its communities each govern: keys, the log, its rules, and serving."""
