"""Language models, with and without a KV cache, calibrated and checked from text."""

import json

import numpy as np
import pytest
from scipy.special import log_softmax

import quantkit as qk
from quantkit import pipeline
from tests import decoder as tiny
from tests.engine.tiny import run, saved
from tests.quantized import MEASURING, SEARCH, as_proto, int8_layers, run_stages

pytest.importorskip("tokenizers", reason="reading text needs tokenizers")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("decoder")


@pytest.fixture(scope="module")
def texts(folder):
    return tiny.write_texts(folder)


@pytest.fixture
def lines(folder, texts):
    return qk.TextFile(folder / "texts.txt", folder / "tokenizer.json", max_tokens=24)


def checked(folder, lines, reference, candidate):
    paths = saved(reference, folder / "a.onnx"), saved(candidate, folder / "b.onnx")
    return qk.check(*paths, lines, device="cpu").to_dict()


def all_int8(folder, lines, proto):
    from quantkit.api.calibrate import open_context, summarize

    options = qk.CalibrationOptions(device="cpu")
    context = open_context(saved(proto, folder / "m.onnx"), lines, None, options)
    return summarize(pipeline.run(pipeline.without(pipeline.DEFAULT, *SEARCH), context))


def with_node_input(proto, output, index, name):
    next(x for x in proto.graph.node if x.output[0] == output).input[index] = name
    return proto


@pytest.mark.parametrize("build", [tiny.decoder, tiny.merged, lambda: tiny.decoder(cached=False)])
def test_perplexity_is_that_of_whole_texts(folder, texts, lines, build):
    losses, proto = [], tiny.decoder()
    for ids in texts:
        logs = log_softmax(run(proto, **tiny.feed(ids))["logits"][0].astype(float), axis=1)
        losses += list(-logs[np.arange(len(ids) - 1), ids[1:]])
    result = checked(folder, lines, build(), build())
    assert result["perplexity_reference"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)
    assert result["perplexity_candidate"] == result["perplexity_reference"]


def test_a_model_that_sees_later_tokens_has_no_perplexity(folder, lines):
    encoder = tiny.decoder(cached=False, causal=False)
    assert "perplexity_reference" not in checked(folder, lines, encoder, encoder)


def test_a_fault_that_only_later_steps_show_is_found(folder, lines):
    """The cached values are taken for keys, which the prompt alone never shows."""
    swapped = with_node_input(tiny.decoder(), tiny.PRESENT[0], 0, tiny.PAST[1])
    prompt = tiny.feed([1, 2, 3])
    assert np.array_equal(run(swapped, **prompt)["logits"], run(tiny.decoder(), **prompt)["logits"])
    assert checked(folder, lines, tiny.merged(), tiny.merged(swapped))["broken"]


def test_the_search_measures_the_kl_of_the_next_token(folder, lines):
    """With every quantizer on, the sum of their sensitivities is near the KL that `check` finds."""
    context = run_stages(MEASURING, tiny.decoder(), lines)
    kl = context.validation.comparison.figures["kl"]
    assert 0.5 * kl < sum(context.sensitivity.values()) < 2 * kl


@pytest.mark.parametrize("build", [tiny.decoder, tiny.merged])
def test_an_int8_decoder_keeps_its_perplexity_and_its_inputs(folder, lines, build):
    result = all_int8(folder, lines, build())
    assert len(int8_layers(result.model)) == 5 and result.passed
    figures = result.to_dict()["check"]
    assert figures["perplexity_candidate"] < 1.02 * figures["perplexity_reference"]
    assert "Perplexity" in str(result)
    names = [[x.name for x in each.graph.input] for each in (as_proto(result.model), build())]
    assert names[0] == names[1]


def test_a_merged_decoder_still_ignores_the_dummy_cache_beside_a_prompt(folder, lines):
    written = all_int8(folder, lines, tiny.merged()).model
    prompt = tiny.feed([5, 6, 7]) | {"use_cache_branch": np.array([False])}
    dummy = dict.fromkeys(tiny.PAST, np.ones((1, 1, 1, 32), np.float32))
    assert np.array_equal(*(run(written, **prompt | x)["logits"] for x in ({}, dummy)))


def test_a_step_branch_without_a_causal_mask_cannot_stand_for_the_prompts(folder, lines):
    result = all_int8(folder, lines, tiny.merged(tiny.decoder(causal=False)))
    assert [x.op_type for x in result.model.graph] == ["If"] and result.passed
    assert "decoder_with_past_model.onnx" in str(result)


def test_the_recorded_shapes_let_an_engine_take_prompts_and_steps(folder, lines):
    shapes = json.loads(
        all_int8(folder, lines, tiny.decoder()).model.metadata_props["quantkit.shapes"]
    )
    new, cached, mask = (
        [x[axis] for x in shapes[name]]
        for name, axis in (("input_ids", 1), (tiny.PAST[0], 2), ("attention_mask", 1))
    )
    assert (new, cached[::2]) == ([1, 1, 24], [0, 23])
    assert mask == [a + b for a, b in zip(new, cached, strict=True)]
