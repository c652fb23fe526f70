import argparse
import collections
import dataclasses
import pathlib

import pytest

from samerun.probe import values
from samerun.probe.walker import Place, members, user_variables, walk


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    count: int = 1


class Hostile:
    def __getattr__(self, name):
        raise AssertionError("the walker ran the job's code")


def enclosing():
    count = 1
    return lambda: count


def running():
    count = 1
    while True:
        yield count


def started(generator):
    next(generator)
    return generator


def places(**variables):
    roots = [Place(name, value) for name, value in variables.items()]
    return {place.path: place for place in walk(roots, lambda thing: members(thing, 8), 4)}


@pytest.mark.parametrize(
    ("holder", "read"),
    [
        (Slotted(), lambda holder: holder.count),
        ({"count": 1}, lambda holder: holder["count"]),
        (argparse.Namespace(count=1), lambda holder: holder.count),
        (type("Counter", (), {"count": 1}), lambda holder: holder.count),
        (enclosing(), lambda holder: holder()),
        (started(running()), next),
    ],
)
def test_a_value_is_found_and_replaced_wherever_it_is_kept(holder, read):
    place = places(holder=holder, hostile=Hostile())["holder.count"]
    place.assign(7)
    assert (place.value, place.own, read(holder)) == (1, True, 7)


def test_a_running_functions_variable_is_replaced():
    patience = 1
    next(place for place in user_variables() if place.path == "patience").assign(7)
    assert patience == 7


def test_what_a_library_keeps_is_not_the_jobs_own():
    found = places(path=pathlib.PurePosixPath("a"))
    assert {place.own for name, place in found.items() if name != "path"} == {False}


def test_a_container_is_refilled_for_all_who_hold_it():
    replay = collections.deque([1], maxlen=3)
    values.put(Place("replay", replay), collections.deque([2, 3]))
    assert (list(replay), replay.maxlen) == ([2, 3], 3)


def test_text_stays_out_of_the_trace():
    assert "secret" not in values.shown("secret") + values.shown(["secret"])
    assert values.shown("secret") != values.shown("other")


def test_the_globals_of_the_jobs_other_modules_are_variables_too():
    import tests.support  # noqa: F401

    roots = [place for place in user_variables() if place.path == "tests.support"]
    assert "tests.support.ROOT" in {place.path for place in walk(roots, lambda thing: members(thing, 8), 2)}


def test_a_thing_goes_by_an_attribute_rather_than_by_a_place_in_a_list():
    shared = Slotted()
    assert "engine.scheduler.count" in places(_=[shared], engine=argparse.Namespace(scheduler=shared))
