"""In the head: counting requests, gathering the cluster's metrics, and writing them for Prometheus.

Start with `_ledger.py` for the first, and `_collector.py` for the rest.
"""
