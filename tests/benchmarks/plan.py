"""How long the autoscaler takes to plan for a large cluster: `python -m tests.benchmarks.plan`."""

import random
import statistics
import time

from runtime.autoscaler.providers import NodeType
from runtime.head.autoscaler._plan import Node, State, make_plan
from runtime.model._cluster_file import Policy
from runtime.model._needs import Needs
from runtime.model._providers import labels_of

NODES, DEMANDS, SHAPES = 2_000, 100_000, 100
GIB = 1024**3


def main():
    chance = random.Random(0)
    types = [
        NodeType("small", {"CPU": 8, "memory": 32 * GIB}, max=NODES),
        NodeType("large", {"CPU": 64, "memory": 256 * GIB}, max=NODES),
        NodeType("gpu", {"CPU": 32, "GPU": 4, "memory": 128 * GIB}, {"zone": "a"}, max=NODES),
    ]
    nodes = []
    for index, each in enumerate(chance.choices(types, k=NODES)):
        used = {name: chance.randint(0, total) for name, total in each.resources.items()}
        nodes.append(Node(str(index), each.resources, labels_of(each), used, each.name))
    demands = {}
    for index in range(SHAPES):
        resources = {"CPU": chance.choice([0.5, 1, 2, 4]), "memory": (index + 1) * GIB / 8}
        if index % 10 == 0:
            resources["GPU"] = chance.choice([0.25, 1])
        demands[Needs(resources, {"zone": "a"} if index % 7 == 0 else {}).shape] = DEMANDS // SHAPES
    policy, state = Policy({each.name: each for each in types}), State(nodes, demands=demands)

    times = []
    for _ in range(7):
        began = time.process_time()
        plan = make_plan(policy, state, 0)
        times.append(time.process_time() - began)
    print(
        f"{NODES} nodes, {DEMANDS} demands in {SHAPES} shapes, {plan.launch.total()} launches: "
        f"median {statistics.median(times) * 1000:.0f} ms of CPU"
    )


if __name__ == "__main__":
    main()
