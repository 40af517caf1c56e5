"""Holds the public `providers` package. The autoscaler itself runs in the head: see `head/autoscaler`."""
