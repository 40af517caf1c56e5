"""Dask: a worker process for each core, with one thread each."""

import os

from distributed import Client, LocalCluster

from tests.benchmarks import timing

if __name__ == "__main__":
    options = {"n_workers": len(os.sched_getaffinity(0)), "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        timing.measure_tasks(lambda items: client.gather(client.map(timing.negate, items, pure=False)))
