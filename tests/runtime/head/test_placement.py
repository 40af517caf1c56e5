from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.head._placement import Placement

amounts = st.dictionaries(st.sampled_from(["CPU", "GPU"]), st.sampled_from([0.1, 0.5, 1.0, 3.0]))


def test_fractions_add_up_exactly():
    placement = Placement()
    placement.open_node("n", {"CPU": 1})
    assert [placement.request(str(key), {"CPU": 0.1}, None) for key in range(11)][-2:] == [["9"], []]
    assert placement.release("0") == ["10"]


def test_a_group_is_spread_even_onto_a_busier_node():
    placement = Placement()
    placement.open_node("busy", {})
    for key in "xyz":
        placement.request(key, {}, None)
    placement.open_node("idle", {})
    for key in "ab":
        placement.request(key, {}, "group")
    assert (placement.placed["a"], placement.placed["b"]) == ("idle", "busy")


def test_work_claimed_before_its_node_reports_still_counts():
    placement = Placement()
    placement.claim("old", {"CPU": 1}, None, "n")
    placement.request("new", {"CPU": 1}, None)
    assert placement.open_node("n", {"CPU": 1}) == []
    assert placement.release("old") == ["new"]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(amounts, min_size=1, max_size=3), st.lists(st.one_of(amounts, st.integers(0, 20)), max_size=40)
)
def test_no_node_is_overfilled_and_nothing_waits_that_would_fit(nodes, steps):
    placement = Placement()
    for id, resources in enumerate(nodes):
        placement.open_node(str(id), resources)
    for key, step in enumerate(steps):
        placement.release(str(step)) if isinstance(step, int) else placement.request(str(key), step, None)
        usage = placement.usage()
        free = [
            {name: round(node.get(name, 0) - usage[str(id)].get(name, 0), 4) for name in ("CPU", "GPU")}
            for id, node in enumerate(nodes)
        ]
        assert all(amount >= 0 for node in free for amount in node.values())
        for wanted, _ in placement.demands():
            assert not any(all(node[name] >= amount for name, amount in wanted.items()) for node in free)
    for key in range(len(steps)):
        placement.release(str(key))
    assert not placement.demands()
    assert not any(placement.usage().values())
