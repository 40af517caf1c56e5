"""In the head: gathering the cluster's metrics, and writing them for Prometheus.

Start with `_collector.py`.
"""
