"""Edits a function of the product for one test. A mutant is (case, function, old, new)."""

import inspect
import textwrap

import pytest


def each_of(mutants):
    """Hands each to the test's fixture `mutant`."""
    return pytest.mark.parametrize("mutant", mutants, ids=[x[0] for x in mutants], indirect=True)


def mutate(monkeypatch, function, old, new):
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1
    constants = compile(source.replace(old, new), "mutant", "exec").co_consts
    (code,) = (x for x in constants if inspect.iscode(x) and x.co_name == function.__name__)
    monkeypatch.setattr(function, "__code__", code)
