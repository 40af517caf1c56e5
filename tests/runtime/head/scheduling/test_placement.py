from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.head.scheduling._placement import Placement
from runtime.model._needs import Grant, Needs

amounts = st.dictionaries(st.sampled_from(["CPU", "disk"]), st.sampled_from([0.1, 0.5, 1.0, 3.0]))


def with_nodes(**nodes):
    placement = Placement()
    for id, resources in nodes.items():
        placement.open_node(id, resources, {"name": id})
    return placement


def ask(placement, key, group=None, *, lease=False, labels=None, pack=False, **resources):
    return placement.request(key, Needs(resources, labels or {}, pack), group, is_lease=lease)


def node_of(placement, keys):
    return "".join(placement.grants[key].node for key in keys)


def test_fractions_add_up_exactly():
    placement = with_nodes(n={"CPU": 1})
    assert [ask(placement, str(key), CPU=0.1) for key in range(11)][-2:] == [["9"], []]
    assert placement.release("0") == ["10"]


def test_labels_spreading_packing_and_groups():
    placement = with_nodes(x={}, y={})
    for key in "abc":
        ask(placement, key, labels={"name": "x"})
    ask(placement, "s")
    ask(placement, "p", pack=True)
    for key in "gh":
        ask(placement, key, "group")
    assert node_of(placement, "abcspgh") == "xxxyxyx"


def test_a_dedicated_node_takes_only_work_that_asks_for_it():
    placement, dedicated = Placement(), {"runtime/dedicated": "head"}
    placement.open_node("h", {}, dedicated)
    assert ask(placement, "a") == []
    assert ask(placement, "b", labels=dedicated) == ["b"]
    assert placement.open_node("n", {}, {}) == ["a"]
    assert node_of(placement, "ab") == "nh"


def test_gpu_nodes_are_a_last_resort_for_other_work():
    placement = with_nodes(g={"CPU": 4, "GPU": 1}, c={"CPU": 2})
    for key in "abc":
        ask(placement, key, CPU=1)
    assert node_of(placement, "abc") == "ccg"


def test_parts_of_gpus_share_a_device_and_never_straddle_two():
    placement = with_nodes(n={"GPU": 4})
    for key, amount in {"a": 0.6, "b": 2, "c": 0.6, "d": 0.4}.items():
        ask(placement, key, GPU=amount)
    assert [placement.grants[key].gpus for key in "abcd"] == [(0,), (1, 2), (3,), (0,)]
    placement.release("d")
    assert ask(placement, "e", GPU=0.7) == []
    assert placement.release("c") == ["e"]


def test_work_claimed_before_its_node_reports_still_counts():
    placement = Placement()
    placement.claim("old", {"CPU": 1}, None, Grant("n"))
    ask(placement, "new", CPU=1)
    assert placement.open_node("n", {"CPU": 1}, {}) == []
    assert placement.release("old") == ["new"]


def test_a_large_request_gets_the_room_that_tasks_free():
    placement = with_nodes(n={"CPU": 2, "disk": 1})
    for key in "ab":
        ask(placement, key, CPU=1, lease=True)
    ask(placement, "large", CPU=2)
    ask(placement, "small", CPU=1, lease=True)
    assert placement.release("a") == []
    assert ask(placement, "unrelated", disk=1) == ["unrelated"]
    assert placement.release("b") == ["large"]


def test_a_large_request_that_waits_for_a_node_or_an_actor_blocks_nobody():
    placement = with_nodes(n={"CPU": 4})
    ask(placement, "actor", CPU=1)
    ask(placement, "task", CPU=1, lease=True)
    ask(placement, "too large", CPU=8)
    ask(placement, "behind the actor", CPU=4)
    assert ask(placement, "small", CPU=1, lease=True) == ["small"]


def test_a_large_request_whose_node_is_booting_blocks_nobody():
    placement = with_nodes(n={"CPU": 2})
    ask(placement, "task", CPU=1, lease=True)
    ask(placement, "large", CPU=2)
    assert ask(placement, "small", CPU=1, lease=True) == []
    assert placement.expect_nodes(frozenset([Needs({"CPU": 2}).shape])) == ["small"]


def test_a_subtask_passes_a_large_request_that_waits_for_its_parent():
    placement = with_nodes(n={"CPU": 1, "GPU": 1})
    ask(placement, "parent", CPU=1, GPU=1, lease=True)
    ask(placement, "large", CPU=1, GPU=1)
    ask(placement, "child", CPU=1, lease=True)
    assert placement.set_lending("parent", True) == ["child"]
    placement.release("child")
    assert placement.set_lending("parent", False) == []
    assert placement.release("parent") == ["large"]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(amounts, min_size=1, max_size=3),
    st.booleans(),
    st.lists(st.one_of(amounts, st.integers(0, 20)), max_size=40),
)
def test_no_node_is_overfilled_and_only_an_earmark_keeps_work_from_free_room(nodes, leases, steps):
    placement = with_nodes(**{str(id): resources for id, resources in enumerate(nodes)})
    for key, step in enumerate(steps):
        placement.release(str(step)) if isinstance(step, int) else ask(
            placement, str(key), lease=leases, **step
        )
        for id, node in placement.nodes.items():
            free = {
                name: round(node.resources.get(name, 0) - node.used.get(name, 0), 4)
                for name in ("CPU", "disk")
            }
            assert min(free.values()) >= 0
            assert id in placement.nodes_making_room.values() or not any(
                shape.fits(free, {}) for shape in placement.waiting
            )
        assert leases or not placement.nodes_making_room
    for key in range(len(steps)):
        placement.release(str(key))
    assert not placement.waiting
    assert not any(node.used or node.groups for node in placement.nodes.values())
