"""Programs are written against these. A name or an argument may be added; none may go or change."""

import inspect

import pytest

import samerun.testing
import samerun.torch

SURFACE = {
    samerun.testing: {
        "assert_matches": "(a, b, **options)",
        "assert_modules_agree": "(a, b, /, *inputs, **keywords)",
        "assert_repeats": "(command, **options)",
        "assert_resumes": "(command, **options)",
        "assert_roundtrip": "(case, **options)",
        "assert_same": "(a, b, **options)",
    },
    samerun.torch: {
        "SealingWriter": "(path, *args, algorithm='xxh3', **kwargs)",
        "VerifyingReader": "(path, *args, seal=None, require_seal=None, validate=None, **kwargs)",
        "check_replicas": "(state, *, group=None, only=(), ignore=())",
        "compare_modules": "(a, b, /, *inputs, exact=False, **keywords)",
        "fingerprint": "(state, *, group=None, only=(), ignore=())",
        "get_rng_state": "(**generators)",
        "load": "(path, map_location=None, *, seal=None, require_seal=None, **options)",
        "load_safetensors": "(path, device='cpu', *, only=(), seal=None, require_seal=None)",
        "set_rng_state": "(state, **generators)",
    },
}


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


@pytest.mark.parametrize("module", SURFACE, ids=lambda module: module.__name__)
def test_the_public_names_and_their_arguments(module):
    assert {name: arguments(getattr(module, name)) for name in dir(module)} == SURFACE[module]


def test_the_reader_and_the_writer_add_no_public_attribute_to_pytorchs(tmp_path):
    for ours in (samerun.torch.VerifyingReader, samerun.torch.SealingWriter):
        added = set(dir(ours(tmp_path))) - set(dir(ours.__base__(tmp_path)))
        assert [name for name in added if not name.startswith("_")] == []
