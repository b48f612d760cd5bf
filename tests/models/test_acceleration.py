"""`accelerate`, `report` and `restore` on models of plain PyTorch."""

import copy
import inspect
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from models.zoo import BF16, Attend, Plain, built, declined, entries, error, paths, randn
from torch._subclasses import FakeTensorMode

import lanewise as lw
from lanewise.models import calls

X = randn(2, 9, 64)


def test_importing_lanewise_imports_no_framework():
    program = "import sys, lanewise; lanewise.accelerate; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_plain_model_keeps_its_results(precision, device, as_if_large):
    model, x = built(Plain).to(device), X.to(device)
    exact = built(Plain).double()(X.double())
    assert lw.accelerate(model, precision) is model
    assert error(model(x).cpu(), exact) < (0.02 if precision else 0.006)
    assert paths(model) == {"INT8" if precision else "exact"}
    assert paths(model, "norm") == {"ops.layer_norm", "ops.rms_norm"}
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert error(compiled(x).cpu(), exact) < (0.02 if precision else 0.006)


def test_patching_twice_and_undoing_touch_no_other_model():
    model, other = built(Plain), built(Plain)
    before, attributes = other(X), [set(vars(module)) for module in model.modules()]
    once = lw.accelerate(model)(X)
    forwards = [vars(module).get("forward") for module in model.modules()]
    assert torch.equal(lw.accelerate(model)(X), once)
    assert [vars(module).get("forward") for module in model.modules()] == forwards
    assert entries(model, "attention")["mixer"].calls == {"exact": 2}
    assert torch.equal(other(X), before)
    assert entries(model, "attention")["mixer"].calls == {"exact": 2}
    assert lw.restore(model) is model
    assert torch.equal(model(X), before)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert lw.report(model).replaced == ()


def test_a_compiled_program_is_not_shared_with_an_unpatched_model(graphs):
    model, other = built(Plain), built(Plain)
    run = torch.compile(lambda model: model(X), fullgraph=True, backend=graphs)
    expected = run(other)
    assert error(run(lw.accelerate(model)), expected) < 0.01
    assert ["lanewise" in graph for graph in graphs] == [False, True]
    assert "lanewise.layer_norm" not in graphs[1] and "lanewise.rms_norm" not in graphs[1]
    assert paths(model) == {"exact"}
    assert torch.equal(run(lw.restore(model)), expected)


def test_repeated_blocks_share_one_program(graphs):
    model = lw.accelerate(torch.nn.Sequential(built(Plain), built(Plain)))
    model[1].mixer.qkv.weight.neg_()
    expected = model(X)
    for block in model:
        block.compile(fullgraph=True, backend=graphs)
    assert error(model(X), expected) < 0.01
    assert len(graphs) == 1
    assert [entry.calls for entry in entries(model, "attention").values()] == [{"exact": 2}] * 2


def test_a_compiled_model_can_be_accelerated(graphs):
    compiled = torch.compile(built(Plain), fullgraph=True, backend=graphs)
    compiled(X)
    lw.accelerate(compiled)(X)
    assert entries(compiled, "attention")["mixer"].calls == {"exact": 1}


@pytest.mark.parametrize("strict", [False, True])
def test_it_exports(strict):
    model = lw.accelerate(built(Plain))
    program = torch.export.export(model, (X,), strict=strict)
    assert "lanewise.scaled_dot_product_attention" in program.graph_module.code
    assert error(program.module()(X), model(X)) < 0.01


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_jit_trace_has_the_models_own_code():
    model, x = lw.accelerate(built(Plain)), randn(1, 5, 64)
    traced = torch.jit.trace(model, -x, check_trace=False)
    assert torch.equal(traced(x), built(Plain)(x)) and declined(model) == {"torch.jit.trace is on"}


def test_a_replica_of_data_parallel_runs_on_its_own_weights(monkeypatch):
    """Its weights are negated where they would be sent to another GPU."""
    replication = sys.modules["torch.nn.parallel.replicate"]
    monkeypatch.setattr(replication, "_broadcast_coalesced_reshape", lambda tensors, *_, **__: [[-x for x in tensors]])
    model, x = copy.deepcopy(lw.accelerate(built(Plain))), randn(1, 5, 64)
    (replica,), (own,) = (replication.replicate(each, [0]) for each in (model, built(Plain)))
    assert torch.equal(replica(x), own(x)) and declined(model) == {"it is a replica of nn.DataParallel"}
    assert len(entries(model, "norm")) == 2


def test_new_settings_replace_the_old():
    model = lw.accelerate(built(Plain), keep=0.5)
    assert "keeps 0.5" in entries(model, "attention")["mixer"].detail
    lw.accelerate(model, skip="norm")
    assert entries(model, "attention")["mixer"].detail == "exact"
    assert "forward" not in vars(model.norm)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_on_its_own_weights(duplicate):
    model = lw.accelerate(built(Plain))
    expected, twin = model(X), duplicate(model)
    for weight in model.parameters():
        weight.zero_()
    assert torch.equal(twin(X), expected)
    assert entries(twin, "attention")["mixer"].calls == {"exact": 2}


def test_the_state_dict_the_classes_and_the_signatures_stay():
    model, other = lw.accelerate(built(Plain)), built(Plain)
    assert list(model.state_dict()) == list(other.state_dict())
    for ours, theirs in zip(model.modules(), other.modules(), strict=True):
        assert (type(ours), inspect.signature(ours.forward)) == (type(theirs), inspect.signature(theirs.forward))


def test_small_calls_on_a_gpu_are_the_models_own(monkeypatch):
    monkeypatch.setattr(calls, "is_too_small", lambda x: True)
    model = lw.accelerate(built(Plain))
    assert torch.equal(model(X), built(Plain)(X))
    assert declined(model) == declined(model, "norm") == {"the input is too small to gain"}


@pytest.mark.parametrize(
    ("shape", "is_small"), [((2, 1024, 1280), True), ((1, 4608, 3072), False), ((1, 16384, 384), False)]
)
def test_wide_or_long_attention_is_not_small(shape, is_small):
    with FakeTensorMode():
        assert calls.is_too_small_to_attend(torch.empty(shape, device="cuda")) == is_small


def test_a_wrapper_that_came_later_outlives_restore():
    model, seen = lw.accelerate(built(Plain)), []
    inner = model.mixer.forward
    model.mixer.forward = lambda x: seen.append(x) or inner(x)
    model(X)
    assert paths(model) == {"exact"}
    assert torch.equal(lw.restore(model)(X), built(Plain)(X))
    assert (len(seen), inner.__self__.tally.entry("", "", "").calls) == (2, {"exact": 1})


def test_a_patch_that_another_library_removed_is_reported_and_can_be_put_back():
    from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module

    model = built(Plain)
    add_hook_to_module(model.mixer, ModelHook())
    lw.accelerate(model)(X)
    assert paths(model) == {"exact"}
    remove_hook_from_module(model.mixer)
    assert "since replaced" in entries(model, "attention", "left")["mixer"].detail
    lw.accelerate(model)(X)
    assert paths(model) == {"exact"}


@pytest.mark.parametrize("skip", ["mixer", ["mix*"], [type(Plain().mixer)], lambda model: [model.mixer]])
def test_skip_takes_names_patterns_classes_and_modules(skip):
    model = built(Plain)
    lw.accelerate(model, "int8", skip=skip(model) if callable(skip) else skip)
    left = {entry.name for entry in lw.report(model).left if entry.detail == "it is in skip"}
    assert left == {"mixer", "mixer.qkv", "mixer.out"}
    assert torch.equal(model.mixer(X), built(Plain).mixer(X))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"precision": "fp8"}, ValueError, 'precision must be None, "int8" or "int4"; found \'fp8\''),
        ({"precision": "int4"}, ValueError, "is for models that generate text, and Sequential does not"),
        ({"keep": 0}, ValueError, "keep must be a share above 0"),
        ({"keep": float("nan")}, ValueError, "keep must be a share above 0"),
        ({"keep": "half"}, TypeError, "keep must be a number or None"),
        ({"keep": lambda t: 0.5}, ValueError, "Sequential.forward has no timestep"),
        ({"skip": ["mixr"]}, ValueError, "skip has 'mixr', which matches no module"),
        ({"skip": [3]}, TypeError, "skip must hold names, modules or classes"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(options, kind, message):
    model = torch.nn.Sequential(built(Plain))
    with pytest.raises(kind, match=message):
        lw.accelerate(model, **{"precision": "int8"} | options)
    assert lw.report(model).replaced == ()
    assert torch.equal(model(X), built(Plain)(X))


@pytest.mark.parametrize("function", [lw.accelerate, lw.report, lw.restore])
def test_what_is_no_model_is_refused(function):
    with pytest.raises(TypeError, match=r"model must be a torch.nn.Module or a diffusers pipeline; found a str"):
        function("a name")


def test_nothing_to_replace_is_a_warning_with_reasons():
    model = torch.nn.ModuleList([torch.nn.GroupNorm(1, 4), torch.nn.MultiheadAttention(8, 1)])
    with pytest.warns(UserWarning, match="found nothing to replace in ModuleList") as caught:
        lw.accelerate(model)
    assert caught[0].filename == __file__
    assert str(lw.report(model)).splitlines() == [
        "Replaced: nothing",
        "Left:",
        "  1 × attention: nn.MultiheadAttention attends inside PyTorch, out of reach",
        "    1",
        "  1 × linear: precision is None",
        "    1.out_proj",
        "  1 × norm: the formula of GroupNorm is not one that Lanewise knows",
        "    0",
    ]


def test_an_option_with_nothing_to_act_on_is_a_warning():
    with pytest.warns(UserWarning, match="no attention for keep"):
        lw.accelerate(torch.nn.LayerNorm(8), keep=0.5)
    with pytest.warns(UserWarning, match="nothing to run in INT8"):
        lw.accelerate(torch.nn.LayerNorm(8), "int8")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        lw.accelerate(Attend(), "int8", keep=0.5)


def test_the_report_groups_layers():
    model = lw.accelerate(torch.nn.Sequential(*[built(Plain) for _ in range(3)]))
    model(X)
    assert "  3 × attention: exact\n    *.mixer\n    3 × exact\n" in str(lw.report(model))


# Norms


def known_norms():
    from diffusers.models.normalization import FP32LayerNorm, RMSNorm
    from transformers.models.qwen2.modeling_qwen2 import Qwen2RMSNorm

    return [
        torch.nn.LayerNorm(64, eps=0.5),
        torch.nn.LayerNorm(64, elementwise_affine=False),
        torch.nn.RMSNorm(64),
        FP32LayerNorm(64, 0.5),
        RMSNorm(64, 0.5),
        RMSNorm(64, 0.5, elementwise_affine=False),
        Qwen2RMSNorm(64, 0.5),
    ]


def test_known_norms_keep_their_formulas():
    for norm in known_norms():
        for weight in norm.parameters():
            weight.copy_(randn(64, seed=weight.numel() + int(weight[0])))
        exact = copy.deepcopy(norm).double()(X.double()) if "FP32" not in repr(norm) else norm(X.float())
        found = lw.accelerate(norm.to(BF16))(X)
        assert found.dtype == BF16 and error(found, exact) < 0.004, norm
        assert len(paths(norm, "norm")) == 1, norm


def test_a_norm_whose_result_would_change_type_is_its_own():
    for norm in known_norms()[4::2]:
        expected = norm(X)
        assert expected.dtype == torch.float32 and torch.equal(lw.accelerate(norm)(X), expected)
        assert declined(norm, "norm") == {"the weight's type is not the input's"}


def test_a_norm_whose_class_was_exchanged_runs_the_new_code():
    class Negating(torch.nn.LayerNorm):
        def forward(self, x):
            return -x

    norm, x = lw.accelerate(torch.nn.LayerNorm(8, dtype=BF16)), randn(2, 8)
    norm.__class__ = Negating
    assert torch.equal(norm(x), -x)
    assert declined(norm, "norm") == {"its class or its code was exchanged"}


def test_a_norm_of_the_wrong_width_fails_as_ever():
    with pytest.raises(RuntimeError, match="normalized_shape"):
        lw.accelerate(torch.nn.LayerNorm(32, elementwise_affine=False))(X)


def test_other_norms_are_left_and_named():
    class ChannelsFirst(torch.nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.mT).mT

    weighed = torch.nn.utils.parametrizations.weight_norm(torch.nn.LayerNorm(9))
    model = torch.nn.ModuleList([ChannelsFirst(9), torch.nn.LayerNorm((9, 64)), weighed, Attend()])
    assert [entries(lw.accelerate(model), "norm", "left")[name].detail for name in "012"] == [
        "the formula of ChannelsFirst is not one that Lanewise knows",
        "it normalises several axes",
        "its weight is computed",
    ]
