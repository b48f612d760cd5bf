"""`QuantizedLinear` and its stored form."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from typing import TypeAlias

import torch

from lanewise import ops
from lanewise.nn.weight_view import WeightView, refuse_write
from lanewise.ops.layers.api import flat_linear
from lanewise.ops.layers.int4 import Int4Weight
from lanewise.ops.layers.quantized import group_size_for

Weight: TypeAlias = ops.QuantizedArray | Int4Weight

_VERSION = 1  # of the stored form
_PLACEHOLDER = (1,)  # the shape of the `weight` in a state dict
_FORMAT_NUMBERS = {"int8": 1, "int4": 2}


def _tensors(weight: Weight) -> tuple[torch.Tensor, torch.Tensor]:
    return weight.codes, weight.scales


def _quantized(weight: torch.Tensor, format: str, group_size: int | None) -> Weight:
    """A weight on the host visits the GPU if there is one, since the simulator would take minutes over a model."""
    if weight.device.type != "cpu" or not torch.cuda.is_available():
        return ops.quantize_weight(weight, format, group_size=group_size)
    found = ops.quantize_weight(weight.detach().cuda(), format, group_size=group_size)
    codes, scales = _tensors(found)
    return found._replace(codes=codes.cpu(), scales=scales.cpu())


def _header(weight: Weight) -> list[int]:
    header = [_VERSION, _FORMAT_NUMBERS[weight.format], weight.columns]
    return [*header, weight.rows, weight.group] if isinstance(weight, Int4Weight) else header


def stored_format(header: torch.Tensor) -> tuple[str, int | None]:
    """The format and group size of a layer that can load a state dict with this `weight_format`."""
    numbers = header.flatten().tolist()
    for format, number in _FORMAT_NUMBERS.items():
        if numbers[:2] == [_VERSION, number]:
            return format, numbers[-1] if format == "int4" else None
    raise ValueError(f"its version and format are {numbers[:2]}, which this release of Lanewise does not know")


def _stored(weight: Weight) -> dict[str, torch.Tensor]:
    """All are integers, so that no cast of a model's floats touches them."""
    codes, scales = _tensors(weight)
    return {
        "weight_codes": codes,
        "weight_scales": scales.view(torch.int32),
        "weight_format": torch.tensor(_header(weight), dtype=torch.int32, device=codes.device),
    }


class QuantizedLinear(torch.nn.Linear):  # type: ignore[misc]
    """A `torch.nn.Linear` that keeps only a quantised weight, and runs `ops.linear`.

    Make one with `from_linear`, or construct one, whose weight and bias are zeros, and load a state dict.
    """

    group_size: int | None = None  # of a layer that was pickled before there were groups

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "int8",
        group_size: int | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)  # that of `Linear` would make the float weight
        self.in_features = in_features
        self.out_features = out_features
        self.format = format
        """The name of the weight's format."""
        self.group_size = group_size_for(format, group_size)
        """For "int4", the input features that share a scale, or -1 for all of them. For "int8" it is None."""
        unset = torch.empty(out_features, in_features, device="meta", dtype=dtype)
        outline = ops.quantize_weight(unset, format, group_size=group_size)
        self._dtype = outline.dtype
        codes, scales = (torch.zeros(x.shape, dtype=x.dtype, device=device) for x in _tensors(outline))
        self._keep(outline._replace(codes=codes, scales=scales))
        zeros = torch.nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None
        self.register_parameter("bias", zeros)

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Linear, format: str = "int8", *, group_size: int | None = None
    ) -> QuantizedLinear:
        """A quantised copy of a layer, on its device. The two share the bias; hooks are not copied."""
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"linear must be a torch.nn.Linear; found a {type(linear).__name__}")
        if isinstance(linear, QuantizedLinear) and linear.format == format and group_size in (None, linear.group_size):
            layer = cls._holding(linear.quantized_weight, linear.group_size)
        else:
            layer = cls._holding(_quantized(linear.weight, format, group_size), group_size)
        layer.bias = linear.bias
        layer.train(linear.training)
        return layer

    @classmethod
    def _holding(cls, weight: Weight, group_size: int | None) -> QuantizedLinear:
        """With no bias."""
        rows = weight.rows if isinstance(weight, Int4Weight) else weight.codes.shape[0]
        layer = cls(weight.columns, rows, False, "meta", weight.dtype, format=weight.format, group_size=group_size)
        layer._keep(weight)
        return layer

    def _keep(self, weight: Weight) -> None:
        """As parameters, since offloading may leave buffers on the GPU."""
        for name, tensor in _stored(weight).items():
            self.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))

    @property
    def quantized_weight(self) -> Weight:
        """The weight for `ops.linear`. Ask for it at each call, since offloading replaces its tensors."""
        if self.format == "int4":
            return Int4Weight(self.weight_codes, self.weight_scales, self.out_features, self.in_features, self._dtype)
        scales = self.weight_scales.view(torch.float32)
        return ops.QuantizedArray(self.weight_codes, scales, self.in_features, self._dtype, self.format)

    @property
    def weight(self) -> torch.Tensor:
        """The float weight, read-only. It is dequantised whenever its values are used."""
        if torch.compiler.is_compiling():  # which drops the work if only the type or shape is used
            return self.quantized_weight.dequantize()
        shape = self.out_features, self.in_features
        return WeightView(lambda: self.quantized_weight.dequantize(), shape, self._dtype, self.weight_codes.device)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "weight":
            refuse_write()
        super().__setattr__(name, value)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """`input @ weight.T + bias`, in the type of `input`."""
        if self.format == "int8" and isinstance(input, torch.Tensor) and input.shape[-1:] == (self.in_features,):
            # The host's time counts in small layers, and `quantized_weight` takes as much as half a launch.
            return flat_linear(input, self.weight_codes, self.bias, None, None, None, None, self.weight_scales, None)
        return ops.linear(input, self.quantized_weight, self.bias)

    def reset_parameters(self) -> None:
        """Set the weight and bias to zeros, as the constructor does."""
        arguments = self.in_features, self.out_features, self.bias is not None, self.weight_codes.device
        fresh = QuantizedLinear(*arguments, format=self.format, group_size=self.group_size)
        self.load_state_dict(fresh.state_dict())

    def extra_repr(self) -> str:
        """With the format."""
        groups = "" if self.group_size is None else f", group_size={self.group_size}"
        return f"{super().extra_repr()}, format={self.format!r}{groups}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> QuantizedLinear:
        """`weight` follows a cast of the model, as a float weight would."""
        if fn(self.weight_scales.new_empty(0)).dtype != torch.int32:
            raise TypeError("a QuantizedLinear's codes and scales cannot change type; use .to(dtype), which skips them")
        dtype = fn(self.weight_scales.new_empty(0, dtype=self._dtype)).dtype
        super()._apply(fn, recurse)
        self._dtype = dtype
        return self

    def _save_to_state_dict(self, destination: dict[str, torch.Tensor], prefix: str, keep_vars: bool) -> None:
        """With a `weight` that no float layer can take. Were there none, loaders would leave such a layer random."""
        destination[prefix + "weight"] = self.weight_codes.new_zeros(_PLACEHOLDER)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _problem_with(self, stored: dict[str, torch.Tensor]) -> str | None:
        """Parts of two weights would make nonsense together, so even a load that is not strict takes all or none."""
        own = {name: x for name, x in self._parameters.items() if name != "bias"}
        if "weight_format" in stored and not stored["weight_format"].is_meta:
            header = stored["weight_format"].flatten().tolist()
            wanted = _header(self.quantized_weight)
            if header != wanted:
                sizes = "input features" if self.format == "int8" else "input features, output features and group"
                return f"its version, format and {sizes} are {header}, but this layer reads {wanted}"
        for name, tensor in own.items():
            if name not in stored:
                return f"it lacks {name}"
            if (stored[name].dtype, stored[name].shape) != (tensor.dtype, tensor.shape):
                found = f"{stored[name].dtype} of {tuple(stored[name].shape)}"
                return f"{name} must be {tensor.dtype} of {tuple(tensor.shape)}; found {found}"
        return None

    def _load_from_state_dict(
        self,
        state_dict: MutableMapping[str, torch.Tensor],
        prefix: str,
        local_metadata: dict[str, object],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """A float weight is quantised. PyTorch has made `state_dict` a copy of the caller's."""
        stored = {name: state_dict[prefix + name] for name in self._parameters if prefix + name in state_dict}
        stored.pop("bias", None)
        weight = state_dict.pop(prefix + "weight", None)
        if weight is not None and weight.shape != _PLACEHOLDER:
            stored = _stored(_quantized(weight, self.format, self.group_size))
            state_dict.update({prefix + name: tensor for name, tensor in stored.items()})
        if stored and (problem := self._problem_with(stored)):
            error_msgs.append(f"cannot load {prefix}weight: {problem}")
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
