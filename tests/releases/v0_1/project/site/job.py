"""A job that cannot finish until it runs on a node that offers the resource `upgraded`."""

import math
import os
import time

import runtime

with runtime.sync.connect() as cluster:
    if "upgraded" not in cluster.status().resources:
        print("waiting for the upgrade")
        time.sleep(600)
    print(os.environ["MODE"], cluster.run(math.factorial, 5))
