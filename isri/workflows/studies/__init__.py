"""Many pairs on many probes."""
