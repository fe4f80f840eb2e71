from hypothesis import given
from hypothesis import strategies as st

from router.discovery.roster import Roster
from router.discovery.source import Found
from router.settings import NodeSettings


def pod(name, address=None, terminating=False):
    return Found(NodeSettings(url=f"http://{address or name}:1", name=name), terminating)


def view(roster):
    return {spec.name: roster.leaving.get(url) for url, spec in roster.nodes.items()}


def roster_of(*found):
    roster = Roster()
    roster.follow(["source"], 0)
    assert roster.take("source", list(found), 0) == []
    return roster


def test_a_dropped_node_leaves_from_the_first_sign_and_goes_when_allowed():
    roster = roster_of(pod("a"), pod("b"))
    roster.take("source", [pod("a", terminating=True), pod("b")], 5)
    roster.dismiss(lambda spec, since: True)
    assert view(roster) == {"a": 5, "b": None}
    roster.take("source", [pod("b")], 9)
    roster.dismiss(lambda spec, since: False)
    assert view(roster) == {"a": 5, "b": None}
    roster.dismiss(lambda spec, since: True)
    assert view(roster) == {"b": None}


def test_a_node_that_returns_serves_again_and_has_arrived():
    roster = roster_of(pod("a"), pod("b"))
    assert roster.take("source", [pod("b")], 1) == []
    assert roster.take("source", [pod("a"), pod("b")], 2) == [pod("a").spec]
    assert view(roster) == {"a": None, "b": None}


def test_an_address_or_a_name_that_is_used_again_belongs_to_the_newcomer():
    roster = roster_of(pod("old", "x"), pod("set-0", "y"))
    newcomers = [pod("new", "x"), pod("set-0", "z")]
    arrived = roster.take("source", [pod("old", "x", True), *newcomers], 1)
    assert set(roster.nodes.values()) == set(arrived) == {each.spec for each in newcomers}
    assert not roster.leaving


def test_an_address_that_changes_hands_between_two_lists_has_arrived():
    roster = roster_of(pod("old", "x"))
    assert roster.take("source", [pod("new", "x")], 1) == [pod("new", "x").spec]


def test_a_new_weight_is_no_arrival():
    roster = roster_of(pod("a"))
    heavier = NodeSettings(url="http://a:1", name="a", weight=2)
    assert roster.take("source", [Found(heavier)], 1) == []
    assert (list(roster.nodes.values()), roster.leaving) == ([heavier], {})


def test_a_pod_that_one_of_two_slices_calls_terminating_is_leaving():
    assert view(roster_of(pod("a"), pod("a", terminating=True))) == {"a": 0}


def test_a_replaced_source_counts_until_its_successor_answers():
    roster = roster_of(pod("a"))
    roster.follow(["other"], 1)
    assert view(roster) == {"a": None}
    roster.take("other", [pod("b")], 2)
    assert view(roster) == {"a": 2, "b": None}
    roster.follow([], 3)
    assert view(roster) == {"a": 2, "b": 3}


PODS = st.lists(st.builds(pod, st.sampled_from("abc"), st.sampled_from("xyz"), st.booleans()))


@given(st.lists(PODS, min_size=1))
def test_only_listed_nodes_serve_and_no_name_is_held_twice(history):
    roster = roster_of()
    for now, found in enumerate(history):
        roster.take("source", found, now)
        names = [spec.name for spec in roster.nodes.values()]
        assert len(names) == len(set(names))
        for url, spec in roster.nodes.items():
            serves = Found(spec) in found and Found(spec, True) not in found
            assert (url not in roster.leaving) == serves
    roster.take("source", [], len(history))
    roster.dismiss(lambda spec, since: True)
    assert roster.nodes == roster.leaving == {}
