import random
from collections import Counter
from dataclasses import replace

import pytest

from runtime.autoscaler.providers import NodeType
from runtime.head.autoscaler._plan import Node, State, make_plan
from runtime.head.autoscaler._wording import why_infeasible
from runtime.head.scheduling._placement import Placement
from runtime.model._cluster_file import Policy
from runtime.model._needs import Needs
from runtime.model._providers import labels_of

SMALL = NodeType("small", {"CPU": 2}, max=10)
LARGE = NodeType("large", {"CPU": 16}, max=10)
GPU = NodeType("gpu", {"CPU": 8, "GPU": 2}, {"zone": "west"}, max=10)


def shape(labels=None, **resources):
    return Needs(resources, labels or {}).shape


def policy_of(*types, **options):
    return Policy({each.name: each for each in types}, **options)


def random_case(seed):
    chance = random.Random(seed)

    def amounts(**choices):
        return {name: amount for name, among in choices.items() if (amount := chance.choice(among))}

    def labels():
        return chance.choice([{}, {}, {"zone": "a"}, {"zone": "b"}])

    types = []
    for index in range(chance.randint(0, 4)):
        least = chance.choice([0, 0, 1, 2])
        resources = amounts(CPU=[1, 4, 16], GPU=[0, 0, 1, 4], disk=[0, 10])
        types.append(NodeType(f"t{index}", resources, labels(), least, least + chance.randint(0, 5)))
    most = chance.choice([None, sum(each.min for each in types) + chance.randint(0, 6)])
    demands = {
        shape(
            labels(), **amounts(CPU=[0, 0.3, 1, 3, 20], GPU=[0, 0, 0, 0.4, 0.6, 2], disk=[0, 0, 4])
        ): chance.randint(1, 12)
        for _ in range(chance.randint(0, 5))
    }
    return chance, policy_of(*types, max_nodes=most, idle_timeout=3), demands


@pytest.mark.parametrize("first_seed", range(0, 1000, 250))
def test_no_maximum_is_passed_and_nothing_that_a_type_fits_is_infeasible(first_seed):
    for seed in range(first_seed, first_seed + 250):
        chance, policy, demands = random_case(seed)
        types = policy.node_types
        nodes = [
            Node(
                f"{name}-{index}",
                each.resources,
                labels_of(each),
                chance.choice([{}, each.resources]),
                name,
                chance.choice([None, 0]),
            )
            for name, each in types.items()
            for index in range(chance.randint(0, 2))
        ]
        booting, leaving = (Counter({name: chance.randint(0, 1) for name in types}) for _ in range(2))
        failing = {name for name in types if chance.random() < 0.3}
        requests = dict(list(demands.items())[: chance.randint(0, 2)])
        plan = make_plan(policy, State(nodes, booting, leaving, demands, requests, failing), 100)

        counts = Counter(node.node_type for node in nodes) + booting + leaving + plan.launch
        assert all(counts[name] <= types[name].max for name in plan.launch), seed
        assert not plan.launch or policy.max_nodes is None or counts.total() <= policy.max_nodes, seed
        assert failing.isdisjoint(plan.launch), seed
        assert all(node.empty_since is not None for node in nodes if node.id in plan.terminate), seed
        for each in demands:
            fits = any(each.fits(kind.resources, labels_of(kind)) for kind in types.values())
            assert (plan.verdicts[each] == "infeasible") == (not fits), seed


@pytest.mark.parametrize("first_seed", range(0, 100, 50))
def test_it_converges_under_constant_demand_with_the_real_placement(first_seed):
    for seed in range(first_seed, first_seed + 50):
        chance, policy, demands = random_case(seed)
        placement, boots, kinds, emptied = Placement(), [], {}, {}
        for each, count in demands.items():
            for index in range(count):
                placement.request(f"{each}{index}", Needs(dict(each.resources), dict(each.labels)), None)
        last_action = 0
        for now in range(100):
            for index, (ready, name) in enumerate(boots):
                if ready == now:
                    kinds[str(index)] = name
                    placement.open_node(
                        str(index), policy.node_types[name].resources, labels_of(policy.node_types[name])
                    )
            nodes = [
                Node(
                    id,
                    node.resources,
                    node.labels,
                    node.used,
                    kinds[id],
                    None if node.holdings else emptied.setdefault(id, now),
                )
                for id, node in placement.nodes.items()
            ]
            booting = Counter(name for ready, name in boots if ready > now)
            waiting = {each: len(queue) for each, queue in placement.waiting.items()}
            plan = make_plan(policy, State(nodes, booting, {}, waiting), now)
            # Often longer than the idle timeout.
            boots += [(now + chance.randint(1, 6), name) for name in plan.launch.elements()]
            for id in plan.terminate:
                placement.close_node(id)
            if plan.launch or plan.terminate:
                last_action = now
        assert last_action < 60, seed
        assert set(plan.verdicts.values()) <= {"capped", "infeasible"}, seed
        counts = Counter(node.node_type for node in nodes)
        assert all(each.min <= counts[name] <= each.max for name, each in policy.node_types.items()), seed


@pytest.mark.parametrize(
    ("demands", "launch"),
    [
        ({shape(CPU=1): 1}, {"small": 1}),
        ({shape(CPU=1): 34}, {"large": 2, "small": 1}),
        ({shape(CPU=0.1): 20}, {"small": 1}),
        ({shape(GPU=0.6): 3}, {"gpu": 2}),
        ({shape(GPU=1): 2, shape(CPU=1): 8}, {"gpu": 1}),
        ({shape(CPU=1): 1000}, {"large": 10, "small": 10}),
        ({shape({"zone": "west"}, CPU=1): 1}, {"gpu": 1}),
        ({shape({"runtime/node-type": "large"}): 50}, {"large": 1}),
    ],
)
def test_demand_is_packed_and_gpu_nodes_are_kept_for_work_that_needs_them(demands, launch):
    assert make_plan(policy_of(SMALL, LARGE, GPU), State(demands=demands), 0).launch == launch


def test_a_node_that_demand_counts_on_is_not_idle_and_lagging_usage_launches_nothing():
    nodes = [Node(id, SMALL.resources, node_type="small", empty_since=0) for id in "abc"]
    plan = make_plan(policy_of(SMALL), State(nodes, demands={shape(CPU=2): 2}), 1000)
    assert (plan.launch, plan.terminate, plan.kept) == ({}, ["c"], {"a": "waiting work", "b": "waiting work"})


def test_only_the_providers_nodes_go_and_not_below_the_minimum():
    nodes = [Node(id, SMALL.resources, node_type="small", empty_since=0) for id in "ab"]
    state = State([*nodes, Node("own", {"CPU": 1}, empty_since=0)])
    assert make_plan(policy_of(replace(SMALL, min=1)), state, 59).terminate == []
    assert make_plan(policy_of(replace(SMALL, min=1)), state, 60).terminate == ["a"]


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        (shape(gpu=1), "has no gpu; did you mean 'GPU'?"),
        (shape(GPU=4), "the nearest, node type 'gpu' with 8 CPU, 2 GPU, has only 2 GPU; ask for less"),
        (shape(CPU=20), "node type 'large' with 16 CPU, has only 16 CPU"),
        (shape({"zone": "wset"}), "has no label zone=wset; did you mean 'zone=west'?"),
        (shape(memory=2**33), "no node can hold 8 GiB memory"),
    ],
)
def test_why_it_is_infeasible(wanted, words):
    assert words in why_infeasible(policy_of(SMALL, LARGE, GPU), [], wanted)


def test_a_node_that_is_set_aside_is_replaced_and_terminated_or_else_is_the_last_resort():
    def plan_with(count, most):
        nodes = [Node(str(i), SMALL.resources, node_type="small", empty_since=0) for i in range(count)]
        state = State(set_aside=nodes, leaving={"small": count}, demands={shape(CPU=1): 1})
        plan = make_plan(policy_of(replace(SMALL, max=most), idle_timeout=60), state, 60)
        return plan.launch.total(), len(plan.terminate), plan.verdicts[shape(CPU=1)], bool(plan.last_resorts)

    assert plan_with(1, most=10) == (1, 1, "launching", False)
    assert plan_with(1, most=1) == (0, 1, "capped", True)
    assert plan_with(3, most=10) == (0, 3, "provider_failing", True)
