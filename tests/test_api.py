"""The Python API: typed, documented, and worded for Python callers."""

import inspect
import logging
import typing

import pytest
import torch

import untrojan
from tests.helpers import PLAIN, pixels, tiny_transformer
from untrojan.models.features import Taps

FUNCTIONS = [getattr(untrojan, name) for name in dir(untrojan) if inspect.isfunction(getattr(untrojan, name))]
every_function = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)


def test_dir_lists_the_public_names_alone():
    assert {"scan", "explain", "repair", "load", "ScanResult", "UntrojanError"} <= set(dir(untrojan))
    assert not {"lazy_loader", "core", "partial"} & set(dir(untrojan))


@every_function
def test_every_argument_is_typed_and_documented(function):
    hints = typing.get_type_hints(function)
    for name in inspect.signature(function).parameters:
        assert f"{name}:" in function.__doc__ and "Any" not in str(hints[name])
    assert ">>> " in function.__doc__


@every_function
def test_an_unknown_keyword_is_an_error(function, clean):
    required = [one for one in inspect.signature(function).parameters.values() if one.default is one.empty]
    with pytest.raises(TypeError, match="efort"):
        function(*(clean for one in required if one.kind != one.VAR_KEYWORD), efort="quick")


def test_load_takes_exactly_the_shared_options():
    own = set(inspect.signature(untrojan.load).parameters) - {"model", "images", "needs_input"}
    assert own == set(untrojan.LoadOptions.__annotations__)


def test_errors_name_keywords_in_python_and_flags_on_the_command_line(clean, cli):
    with pytest.raises(untrojan.UntrojanError, match=r"^mean= and std= go together"):
        untrojan.scan(clean, mean=0.5)
    cli("scan", clean, "--mean=0.5").refused("--mean and --std go together")


def test_the_library_logs_and_verbose_shows_the_traceback(clean, cli, caplog):
    with caplog.at_level(logging.INFO, "untrojan"):
        untrojan.load(clean)
    assert "untrojan folder" in caplog.text
    run = cli("scan", "missing.pt", "--verbose")
    assert run.status == 2 and "Traceback" in run.err and "does not exist" in run.err.splitlines()[-1]


def test_features_stream_in_batches_and_equal_the_layers_own():
    network = tiny_transformer("timm vit")
    classifier, taps = untrojan.load(network, mean=0, std=1, size=32), Taps(["head"], ["patch_embed"])
    classifier.batch = 3
    whole = classifier.features(pixels(), taps, exact=True)
    torch.testing.assert_close(whole.outputs["patch_embed"], network.patch_embed(pixels()))
    torch.testing.assert_close(network.head(whole.inputs["head"]), whole.logits)
    streamed = list(classifier.stream(iter([pixels()] * 2), taps, exact=True))
    assert [len(one.logits) for one in streamed] == [3, 3, 2] * 2
    torch.testing.assert_close(torch.cat([one.logits for one in streamed[:3]]), whole.logits)


def test_an_edited_copy_has_its_own_hash_and_no_stale_optimised_model():
    original = untrojan.load(tiny_transformer("timm vit"), **PLAIN)

    def edit(draft):
        draft.logits(pixels()), draft.sha256
        draft.network.head.bias[0] += 100

    edited = original.edited(edit)
    assert edited.logits(pixels())[:, 0].min() > 50 > original.logits(pixels())[:, 0].max()
    assert untrojan.scan(edited, pixels()).sha256 == edited.sha256 != original.sha256
