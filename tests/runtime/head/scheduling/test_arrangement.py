import itertools
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.head.scheduling._arrangement import arrange
from runtime.head.scheduling._capacity import Room
from runtime.model._gangs import gang_of
from tests.runtime.head.scheduling.test_placement import ask, with_nodes

amounts = st.fixed_dictionaries({"CPU": st.integers(1, 4)}, optional={"disk": st.integers(1, 3)})
nodes = st.fixed_dictionaries({"CPU": st.integers(2, 8), "disk": st.integers(1, 5)})


def is_valid(slots, placement, totals, choice):
    used = {id: Counter() for id in choice}
    for resources, id in zip(slots, choice, strict=True):
        used[id].update(resources)
    wanted = {"separate": len(slots), "together": 1}.get(placement, len(used))
    return len(used) == wanted and all(used[id] <= Counter(totals[id]) for id in used)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(amounts, min_size=1, max_size=5),
    st.sampled_from(["spread", "pack", "separate", "together"]),
    st.lists(nodes, min_size=1, max_size=3),
)
def test_it_finds_an_arrangement_exactly_when_trying_them_all_does(slots, placement, totals):
    totals = dict(zip("abc", totals, strict=False))
    grants = arrange(gang_of(slots, {}, placement), {id: Room.of(each, {}) for id, each in totals.items()})
    choices = itertools.product(totals, repeat=len(slots))
    assert (grants is not None) == any(is_valid(slots, placement, totals, each) for each in choices)
    assert grants is None or is_valid(slots, placement, totals, [each.node for each in grants])


def test_it_finds_a_perfect_fit_that_the_quick_passes_miss():
    gang = gang_of([{"CPU": each} for each in (3, 3, 2, 2, 2)], {}, "spread")
    grants = arrange(gang, {"a": Room.of({"CPU": 6}, {}), "b": Room.of({"CPU": 6}, {})})
    assert "".join(each.node for each in grants) == "aabbb"
    gang = gang_of([{"CPU": each} for each in (4, 4, 3, 3, 3, 3)], {}, "pack")
    grants = arrange(gang, {"a": Room.of({"CPU": 10}, {}), "b": Room.of({"CPU": 10}, {})})
    assert grants[0].node != grants[1].node


def test_slots_get_gpus_that_no_other_work_has():
    placement = with_nodes(n={"GPU": 4})
    ask(placement, "actor", GPU=0.6)
    gang = gang_of([{"GPU": 0.5}, {"GPU": 2}, {"GPU": 0.5}], {}, "together")
    assert placement.request_gang("gang", gang) == ["gang"]
    assert [each.gpus for each in placement.grants_of("gang")] == [(3,), (1, 2), (3,)]
    assert ask(placement, "late", GPU=0.5) == []
    assert placement.release("gang") == ["late"]


def test_a_release_looks_at_one_gang_however_many_of_its_shape_wait(monkeypatch):
    placement, gang, tries = with_nodes(n={"CPU": 4}), gang_of([{"CPU": 1}] * 3, {}, "spread"), []
    for key in range(1000):
        placement.request_gang(str(key), gang)
    monkeypatch.setattr(
        "runtime.head.scheduling._placement.arrange", lambda *a: tries.append(a) or arrange(*a)
    )
    assert placement.release("0") == ["1"]
    assert len(tries) == 3
