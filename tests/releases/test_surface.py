"""Today's public names, commands, exit codes and JSON fields include those of every release."""

import inspect
from pathlib import Path

import pytest

import runtime
from actors.testing import check_process_leaks
from tests.e2e.shell import open_shell

HERE = Path(__file__).parent
RELEASES = sorted(each.name for each in HERE.glob("v*_*"))

# Scripts kill the head and then run `runtime start`. They must work though it restarts by itself.
CORRECTED = {"exit code when the cluster is already running": "0"}

pytestmark = pytest.mark.xdist_group("release-surface")


def parse(text):
    return dict(line.split(": ", 1) for line in text.splitlines())


def breaches(released, today):
    """Each way in which a program that was written for `released` could fail `today`."""
    found = [
        f"{subject} was {before}, and is now {today.get(subject, 'gone')}"
        for subject, before in released.items()
        if subject not in today or not is_compatible(subject, before, today[subject])
    ]
    # An addition breaks nothing, unless it is a new demand on something that was already there.
    demands = [each for each in today if " requires " in each and each not in released]
    return [
        *(each for each in found if " requires " not in each),
        *(f"{each}, which it did not" for each in demands if each.partition(" requires ")[0] in released),
    ]


def is_compatible(subject, before, now):
    if subject.endswith("()"):
        return accepts_the_same_calls(parameters_in(before), parameters_in(now))
    # A field that was null in the sample is pinned by its name alone.
    return before == now or (subject.startswith("json ") and before == "null")


def parameters_in(text):
    # A default may be one of the public records.
    names = {name: getattr(runtime, name) for name in runtime.__all__}
    return list(inspect.signature(eval(f"lambda {text[1:-1]}: None", names)).parameters.values())


def accepts_the_same_calls(before, now):
    matched = []
    for position, old in enumerate(before):
        if old.kind in (old.VAR_POSITIONAL, old.VAR_KEYWORD):
            candidates = [each for each in now if each.kind is old.kind]
        elif old.kind is old.KEYWORD_ONLY:
            candidates = [each for each in now if each.name == old.name]
        else:
            candidates = now[position : position + 1]
        if not candidates or not can_replace(old, candidates[0]):
            return False
        if old.kind is old.VAR_POSITIONAL and now.index(candidates[0]) != position:
            return False
        matched += candidates
    added = [each for each in now if each not in matched]
    return all(each.default is not each.empty or "VAR_" in each.kind.name for each in added)


def can_replace(old, new):
    by_name = old.kind in (old.POSITIONAL_OR_KEYWORD, old.KEYWORD_ONLY)
    # The keys of `**options` are listed with `...`, which stands for any default.
    keeps_default = old.default in (old.empty, new.default) or (
        old.default is ... and new.default is not new.empty
    )
    return (
        new.kind in (old.kind, new.POSITIONAL_OR_KEYWORD)
        and (new.name == old.name or not by_name)
        and keeps_default
    )


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    with check_process_leaks(), open_shell(tmp_path_factory.mktemp("surface")) as shell:
        return parse(shell.python(HERE / "surface.py").succeeds())


@pytest.mark.parametrize("release", RELEASES)
def test_nothing_public_has_been_removed_or_changed(release, today):
    released = parse((HERE / release / "surface.txt").read_text())
    assert released
    assert breaches(released | CORRECTED, today) == []


@pytest.mark.parametrize(
    ("before", "now", "is_allowed"),
    [
        ("f(): (a, b=1)", "f(): (a, b=1, c=2, *, d=3)\ng: function", True),
        ("f(): (a, /, *, b)", "f(): (renamed, b=1)", True),
        ("f(): (*, a=...)", "f(): (*, a=5)", True),
        ("json x $.a: null", "json x $.a: string", True),
        ("run: command\nrun requires --a: yes", "run: command", True),
        ("f: await", "g: await", False),
        ("f: await", "f: function", False),
        ("f(): (a, b=1)", "f(): (a)", False),
        ("f(): (a, b=1)", "f(): (a, b=2)", False),
        ("f(): (a, b=1)", "f(): (a, b)", False),
        ("f(): (a, b=1)", "f(): (a, c=1)", False),
        ("f(): (a, b=1)", "f(): (a, c=0, b=1)", False),
        ("f(): (a, b=1)", "f(): (a, *, b=1)", False),
        ("f(): (a, b=1)", "f(): (a, /, b=1)", False),
        ("f(): (a, b=1)", "f(): (a, b=1, *, c)", False),
        ("f(): (a, *rest)", "f(): (a, b=1, *rest)", False),
        ("json x $.a: number", "json x $.a: string", False),
        ("json x $.a: null", "json x $.b: null", False),
        ("run: command", "run: command\nrun requires --a: yes", False),
    ],
)
def test_the_comparison_allows_only_compatible_changes(before, now, is_allowed):
    assert (breaches(parse(before), parse(now)) == []) == is_allowed
