import numpy as np
import pytest
from ops.layers.references import F16, F32, assert_rounded, normal, wide

from lanewise import ops


def tables(*shape):
    """The angles, and their cosines and sines for each channel of a pair."""
    angles = wide(normal(*shape[:-1], shape[-1] // 2)) * 3
    return angles, *(np.repeat(function(angles), 2, -1).astype(F32) for function in (np.cos, np.sin))


def reference(x, weight, angles, across_heads):
    """A pair of channels is a complex number."""
    mean_square = (wide(x) ** 2).mean((-2, -1) if across_heads else -1, keepdims=True)
    weight = 1 if weight is None else wide(weight).reshape(-1, x.shape[-1])
    normalized = np.ascontiguousarray(wide(x) / np.sqrt(mean_square + 1e-6) * weight)
    return (normalized.view(np.complex128) * np.exp(1j * angles[..., None, :])).view(np.float64)


@pytest.mark.parametrize(("heads", "across_heads"), [(24, False), (40, True)])
def test_queries_within_a_fused_projection(machine, heads, across_heads):
    x = normal(2, 3, 3, heads, 128)[:, :, 1]
    weight = normal(128 * (heads if across_heads else 1))
    angles, cos, sin = tables(3, 128)
    exact = reference(x, weight, angles, across_heads)
    machine.call(ops.rms_norm_rope, x, weight, cos, sin, across_heads=across_heads, out=x)
    assert_rounded(x, exact)


@pytest.mark.parametrize("across_heads", [False, True])
@pytest.mark.parametrize("shape", [(1, 2), (3, 5, 70), (1, 33, 600), (0, 2, 8)])
def test_any_heads(shape, across_heads):
    x = np.asfortranarray(normal(*shape, dtype=F16))
    weight = None if len(shape) == 2 else normal(shape[-1] * (shape[-2] if across_heads else 1), dtype=F32)
    angles, cos, sin = tables(*shape[:-2], shape[-1])
    found = ops.rms_norm_rope(x, weight, cos, sin, across_heads=across_heads)
    assert_rounded(found, reference(x, weight, angles, across_heads))


def test_bad_input_is_named():
    x, cos = normal(3, 2, 8), normal(3, 8)
    with pytest.raises(ValueError, match="with D even"):
        ops.rms_norm_rope(x[..., :7], None, cos[:, :7], cos[:, :7])
    with pytest.raises(ValueError, match=r"weight must have shape \(16,\)"):
        ops.rms_norm_rope(x, normal(8), cos, cos, across_heads=True)
    with pytest.raises(ValueError, match=r"sin must broadcast to \(3, 8\)"):
        ops.rms_norm_rope(x, None, cos, cos[:, :4])
