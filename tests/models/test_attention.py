"""A model's calls of `F.scaled_dot_product_attention`: each acts as in PyTorch, on our kernels or on its own."""

import copy
import functools
import threading

import pytest
import torch
import torch.nn.functional as F
from models.zoo import BF16, Attend, declined, entries, error, paths, randn
from torch.nn.attention.bias import causal_lower_right

import lanewise as lw


def qkv(heads=2, length=24, kv_heads=None, keys=None, dtype=BF16):
    kv_shape = 1, kv_heads or heads, keys or length, 64
    return [randn(*shape, seed=i, dtype=dtype) for i, shape in enumerate([(1, heads, length, 64), kv_shape, kv_shape])]


def in_f64(*args, **kwargs):
    def widened(x):
        return x.double() if torch.is_tensor(x) and x.is_floating_point() else x

    return F.scaled_dot_product_attention(*map(widened, args), **{name: widened(x) for name, x in kwargs.items()})


SEEN = torch.arange(24).view(1, 1, 1, 24) < 9
TAKEN = {
    "a key mask": (*qkv(), SEEN),
    "a bias": (*qkv(), 3 * randn(24, 24)),
    "a bias that lowers every key alike": (*qkv(), torch.full((1, 1, 1, 24), -10000.0)),
    "causal": (*qkv(keys=30), None, 0.0, True),
    "a scale": (*qkv(), None, 0.0, False),
    "rank 3": tuple(x[0] for x in qkv()),
    "rank 5": tuple(x[None] for x in qkv()),
    "one head of keys for all": tuple(qkv(kv_heads=1)),
    "narrower values": (*qkv()[:2], randn(1, 2, 24, 48)),
}


@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize("case", TAKEN)
def test_every_argument_acts_by_position_and_by_name(case, precision, as_if_large):
    model, args = lw.accelerate(Attend(), precision), TAKEN[case]
    options = {"scale": 0.3} if case == "a scale" else {}
    named = dict(zip(["query", "key", "value", "attn_mask", "dropout_p", "is_causal"], args, strict=False))
    found = model(*args, **options)
    assert error(found, in_f64(*args, **options)) < (0.04 if precision else 0.005)
    assert torch.equal(model(**named, **options), found)
    assert paths(model) == {"INT8" if precision and case in ("a key mask", "causal", "a scale") else "exact"}
    assert not declined(model)


@pytest.mark.parametrize("precision", [None, "int8"])
def test_grouped_heads(precision, as_if_large):
    model, args = lw.accelerate(Attend(), precision), qkv(heads=4, kv_heads=2)
    assert error(model(*args, enable_gqa=True), in_f64(*args, enable_gqa=True)) < (0.04 if precision else 0.005)
    assert paths(model) == {"INT8" if precision else "exact"}


DECLINED = {
    "the mask may need a gradient": (*qkv(), randn(24, 24), 0.5),
    "the inputs are not f16 or bf16": qkv(dtype=torch.float32),
    "the inputs are not f16 or bf16 ": qkv(dtype=torch.float64),
    "a head has over 256 channels": [randn(1, 1, 4, 512)] * 3,
    "an input is empty": [randn(1, 1, 0, 64)] * 3,
    "a tensor is of a subclass, nested or sparse": (*qkv(keys=30), causal_lower_right(24, 30)),
    "the device is neither the host nor an NVIDIA GPU from sm_80 on": [x.to("meta") for x in qkv()],
}


@pytest.mark.parametrize("reason", DECLINED)
def test_a_declined_call_is_pytorchs_and_is_reported(reason):
    model = lw.accelerate(Attend(), "int8")
    torch.manual_seed(0)
    found = model(*DECLINED[reason])
    torch.manual_seed(0)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(*DECLINED[reason]), rtol=0, atol=0)
    assert (declined(model), paths(model)) == ({reason.strip()}, set())


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_is_pytorchs():
    model, args = lw.accelerate(Attend()), [x[None] for x in qkv()]
    assert torch.equal(torch.vmap(model)(*args), torch.vmap(Attend())(*args))
    assert declined(model) == {"torch.func or forward-mode differentiation is on"}


class ValuesOnly(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return args[2].clone() if function is F.scaled_dot_product_attention else function(*args, **(kwargs or {}))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_another_librarys_function_mode_acts(is_compiled, graphs):
    model, x = lw.accelerate(Attend()), randn(1, 2, 6, 32)
    call = torch.compile(model, fullgraph=True, backend=graphs) if is_compiled else model
    with torch.device("cpu"):
        call(x, x, -x)
    assert (paths(model), declined(model)) == ({"exact"}, set())
    with ValuesOnly():
        found = call(x / 9, x, -x)
    assert torch.equal(found, -x)
    assert declined(model) == {"another function mode is on"}


def test_autocast_sets_the_type():
    model, (q, k, v) = lw.accelerate(Attend()), qkv()
    with torch.autocast("cpu", torch.float16):
        found = model(q.float(), k, v)
    assert (found.dtype, paths(model)) == (torch.float16, {"exact"})
    assert error(found, in_f64(q, k, v)) < 0.002


def test_short_attention_stays_exact_under_int8():
    model = lw.accelerate(Attend(), "int8", keep=0.25)
    assert error(model(*qkv()), in_f64(*qkv())) < 0.005
    assert (paths(model), lw.report(model).int8_heads) == ({"exact"}, 0)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_heads_that_fall_back_are_counted(is_compiled, as_if_large, graphs, monkeypatch):
    monkeypatch.setattr("lanewise.models.patches._PENDING_FLAGS", 2)
    model, (q, k, v) = lw.accelerate(Attend(), "int8"), qkv()
    v[0, 1, 7] *= 1000
    seen = torch.ones(24, dtype=torch.bool).view(1, 1, 1, 24)
    run = torch.compile(model, fullgraph=True, backend=graphs) if is_compiled else model
    for _ in range(3):
        assert error(run(q, k, v, seen, is_causal=False)[0, 0], in_f64(q, k, v)[0, 0]) < 0.04
    report = lw.report(model)
    assert (report.exact_heads, report.int8_heads) == ((1, 2) if is_compiled else (3, 6))
    assert f"{report.exact_heads} of {report.int8_heads} heads fell back" in str(report)
    assert len(graphs) == is_compiled


def test_another_thread_is_untouched_while_the_model_runs():
    found = []

    class Spawning(torch.nn.Module):
        def forward(self, *args):
            thread = threading.Thread(target=lambda: found.append(F.scaled_dot_product_attention(*args)))
            thread.start()
            thread.join()
            return F.scaled_dot_product_attention(*args)

    model = lw.accelerate(Spawning())
    model(*qkv())
    assert entries(model, "attention")[""].calls == {"exact": 1}
    assert torch.equal(found[0], Attend()(*qkv()))


def test_an_error_in_the_model_leaves_no_mode_on():
    model = lw.accelerate(Attend())
    with pytest.raises(ValueError, match="broadcast"):
        model(*qkv(heads=4, kv_heads=3))
    assert not torch.overrides.has_torch_function(qkv())


def helper(*args):
    return torch.nn.functional.scaled_dot_product_attention(*args)


renamed = F.scaled_dot_product_attention


class ThroughHelper(torch.nn.Module):
    @torch.no_grad()
    def forward(self, *args):
        return self.mix(*args)

    def mix(self, *args):
        return helper(*args)


class ThroughAlias(torch.nn.Module):
    def forward(self, *args):
        return renamed(*args)


class ThroughAttribute(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.function = functools.partial(helper)

    def forward(self, *args):
        return self.function(*args)


class ThroughBase(Attend):
    def forward(self, *args):
        return super().forward(*args)


@pytest.mark.parametrize("kind", [ThroughHelper, ThroughAlias, ThroughAttribute, ThroughBase])
def test_attention_is_found_however_it_is_reached(kind):
    model = lw.accelerate(kind())
    model(*qkv())
    assert paths(model) == {"exact"}


# Block sparsity


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = Attend()

    def forward(self, q, k, v, timestep, **options):
        return self.attend(q, k, v, **options)


def two_topics():
    """Each half of 256 queries prefers its own half of the keys, though not by much."""
    q, k, v = qkv(heads=1, length=256)
    for x in (q, k):
        x[..., :128, 0] += 2
        x[..., 128:, 0] -= 2
    return q, k, v


OWN_HALF = torch.block_diag(torch.ones(128, 128), torch.ones(128, 128)).bool()


@pytest.mark.gpu
def test_a_schedule_on_the_gpu(as_if_large):
    model, args = lw.accelerate(Denoiser(), keep=lambda t: t / 1000), two_topics()
    found = model(*[x.cuda() for x in args], timestep=torch.tensor([500], device="cuda"))
    assert error(found.cpu(), in_f64(*args, OWN_HALF)) < 0.005
    assert paths(model) == {"exact, sparse"}


@pytest.mark.parametrize("precision", [None, "int8"])
def test_keep_drops_blocks_of_long_self_attention(precision, as_if_large):
    model, args = lw.accelerate(Attend(), precision, keep=0.5), two_topics()
    assert error(model(*args), in_f64(*args, OWN_HALF)) < (0.04 if precision else 0.005)
    assert paths(model) == {"INT8, sparse" if precision else "exact, sparse"}


def test_keep_leaves_cross_causal_and_biased_attention_dense(as_if_large):
    model, (q, k, v) = lw.accelerate(Attend(), keep=0.5), two_topics()
    for args in [(q[:, :, :16], k, v), (q, k, v, None, 0.0, True), (q, k, v, randn(256))]:
        wide_mask = [x[None] for x in args[3:4] if x is not None]
        assert error(model(*args), in_f64(*args[:3], *wide_mask or args[3:])) < 0.005
    assert paths(model) == {"exact"}


def test_padding_draws_no_block(as_if_large):
    model, (q, k, v) = lw.accelerate(Attend(), keep=0.5), two_topics()
    k[..., 128:, 0] = 50
    seen = torch.arange(256).view(1, 1, 1, 256) < 128
    assert error(model(q, k, v, seen)[:, :, :128], in_f64(q, k, v, seen)[:, :, :128]) < 0.005
    assert paths(model) == {"exact, sparse"}


@pytest.mark.parametrize("compiled", ["nothing", "the model", "the block"])
def test_keep_follows_the_timestep_with_one_graph(compiled, as_if_large, graphs):
    model, args = lw.accelerate(Denoiser(), keep=lambda t: None if t > 800 else t / 1000), two_topics()
    if compiled != "nothing":
        (model if compiled == "the model" else model.attend).compile(fullgraph=True, backend=graphs)
    for timestep, mask in [(900, None), (500, OWN_HALF), (950, None), (400, OWN_HALF)]:
        assert error(model(*args, timestep=torch.tensor([timestep])), in_f64(*args, mask)) < 0.005
    assert sum("attention" in graph for graph in graphs) == (compiled != "nothing") and len(graphs) <= 2


def test_a_schedule_is_copied_and_removed_with_its_model(as_if_large):
    model, args = lw.accelerate(Denoiser(), keep=lambda t: 0.5 if t < 0.8 else 1), two_topics()
    twin = copy.deepcopy(model)
    lw.restore(model)
    assert torch.equal(model(*args, 0.1), Attend()(*args))
    assert not model._forward_pre_hooks and not model._forward_hooks
    assert error(twin(*args, 0.1), in_f64(*args, OWN_HALF)) < 0.005


def test_a_bad_share_names_its_timestep():
    with pytest.raises(ValueError, match=r"keep\(3\) must be a share above 0 and at most 1; found 25"):
        lw.accelerate(Denoiser(), keep=lambda t: 25)(*qkv(), 3)
