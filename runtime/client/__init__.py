"""`Cluster`, and everything else that a process needs in order to use a cluster.

It runs in scripts and commands, and also in every worker, where it backs `current_cluster`. Start with
`_cluster.py`.
"""
