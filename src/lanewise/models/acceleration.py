"""Decides what becomes of each module, and only then changes them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence

import torch

from lanewise.models import blocks, code, compressed, generation, linears, norms, sparsity, trees
from lanewise.models.attention import AttentionPatch, Settings
from lanewise.models.patches import INTERFACE_TALLY, RECORD, SKIPPED, Note, Patch, Tally, record_of
from lanewise.models.reports import Entry, Report
from lanewise.models.trees import Place

Plan = dict[torch.nn.Module, Patch | Note]
_ROOT = "_lanewise_root"  # an attribute of each module that `accelerate` was called on


def _kind(module: torch.nn.Module) -> str | None:
    if isinstance(module, torch.nn.Linear):
        return "linear"
    if blocks.is_known(module):
        return "block"
    if norms.is_norm(module):
        return "norm"
    if isinstance(module, torch.nn.MultiheadAttention) or code.may_call_attention(module):
        return "attention"
    is_named_so = type(module).__name__.endswith(("Attention", "Attn"))
    if is_named_so and not any(_kind(inner) == "attention" for inner in list(module.modules())[1:]):
        return "attention"
    return "generate" if generation.can_generate(module) else None


def _plan_attention(module: torch.nn.Module, settings: Settings, skipped: set[torch.nn.Module]) -> Patch | Note:
    if isinstance(module, torch.nn.MultiheadAttention):
        return Note("attention", "nn.MultiheadAttention attends inside PyTorch, out of reach")
    if not code.may_call_attention(module):
        return Note("attention", "its code has no call of F.scaled_dot_product_attention")
    if any(inner in skipped and _kind(inner) == "attention" for inner in module.modules()):
        return Note("attention", "it holds attention that is in skip")
    earlier = record_of(module)
    is_current = isinstance(earlier, AttentionPatch) and earlier.settings == settings and earlier.is_installed
    return earlier if earlier and is_current else AttentionPatch(module, settings)


def _plan_linears(places: Sequence[Place], precision: str | None) -> Mapping[torch.nn.Module, Note]:
    """What would become of each linear layer that holds floats, and the format that a quantised one should have."""
    if precision is None:
        return {}
    reasons = linears.reasons_to_leave(places, precision)
    formats = {linear: precision for linear, reason in reasons.items() if not reason or linears.is_quantized(linear)}
    for place in places:
        for linear, format in generation.formats(place.module, precision).items():
            if linear in formats or reasons.get(linear) in (linears.TOO_NARROW, linears.OUTSIDE_BLOCKS):
                formats[linear] = format
    left = {linear: Note("linear", reason) for linear, reason in reasons.items() if reason}
    return left | {linear: linears.NOTES[format] for linear, format in formats.items()}


def _is_rounded(record: Patch | Note | None) -> bool:
    return record in linears.NOTES.values()


def _plan(places: Sequence[Place], precision: str | None, settings: Settings, skipped: set[torch.nn.Module]) -> Plan:
    notes = _plan_linears(places, precision)
    plan: Plan = {}
    for name, module, _ in trees.once_each(places):
        kind = _kind(module)
        earlier = record_of(module)
        if kind is None:
            continue
        if _is_rounded(earlier) and (module in skipped or earlier != notes.get(module)):
            raise ValueError(f"{name} is quantised already, and its weights cannot be had back; load the model again")
        if module in skipped:
            plan[module] = Note(kind, SKIPPED)
        elif linears.is_quantized(module):
            plan[module] = notes[module] if _is_rounded(earlier) else linears.CAME_QUANTIZED
        elif kind == "linear":
            plan[module] = notes.get(module, Note(kind, "precision is None"))
        elif kind == "attention":
            plan[module] = _plan_attention(module, settings, skipped)
        elif kind == "block":
            plan[module] = blocks.plan(module, skipped)
        elif kind == "generate":
            plan[module] = generation.plan(module, skipped)
        else:
            plan[module] = earlier if isinstance(earlier, Patch) and earlier.is_installed else norms.plan(module)
    return plan


def _clear(module: torch.nn.Module) -> None:
    if isinstance(record := record_of(module), Patch):
        record.remove()
    vars(module).pop(RECORD, None)


def _set_schedule(model: torch.nn.Module, schedule: sparsity.Schedule | None) -> None:
    earlier = vars(model).get(sparsity.SCHEDULE)
    if earlier is not schedule:
        if earlier is not None:
            vars(model).pop(sparsity.SCHEDULE).remove()
        if schedule is not None:
            schedule.install(model)


def _apply(plan: Plan) -> None:
    for module, record in plan.items():
        if record is record_of(module):
            continue
        _clear(module)
        if isinstance(record, Patch):
            record.install()
        elif _is_rounded(record) and not linears.is_quantized(module):
            vars(module)[RECORD] = Note("linear", "quantising was interrupted; call accelerate again")
        else:
            vars(module)[RECORD] = record


def _keep_of(model: torch.nn.Module, keep: float | sparsity.ShareAt | None) -> float | sparsity.Schedule:
    if not callable(keep):
        return sparsity.checked_share(keep, "keep")
    earlier: sparsity.Schedule | None = vars(model).get(sparsity.SCHEDULE)
    return earlier if earlier and earlier.share_at == keep else sparsity.Schedule(model, keep)


def accelerate(
    model: object, precision: str | None, keep: float | sparsity.ShareAt | None, skip: Iterable[object]
) -> None:
    if precision not in (None, *linears.NOTES):
        raise ValueError(f'precision must be None, "int8" or "int4"; found {precision!r}')
    roots = {name: root for name, root in trees.components(model).items() if trees.is_denoiser(name)}
    if not roots:
        raise ValueError(f"{type(model).__name__} has no transformer or unet; pass the module to accelerate")
    places = {root: list(trees.walk(name, root)) for name, root in roots.items()}
    all_places = [place for group in places.values() for place in group]
    if precision == "int4" and not any(generation.can_generate(place.module) for place in all_places):
        raise ValueError(f'precision="int4" is for models that generate text, and {type(model).__name__} does not')
    skipped = trees.skipped(skip, all_places)
    settings = {root: Settings(precision == "int8", _keep_of(root, keep)) for root in places}
    plan: Plan = {}
    for root in places:
        compressed.adopt(root, skipped)
        plan |= _plan(places[root], precision, settings[root], skipped)
    to_quantize = [
        place
        for place in trees.once_each(all_places)
        if _is_rounded(plan.get(place.module)) and not linears.is_quantized(place.module)
    ]
    linears.require_finite(to_quantize)

    _apply(plan)
    for root, (_, share) in settings.items():
        vars(root)[_ROOT] = True
        _set_schedule(root, share if isinstance(share, sparsity.Schedule) else None)
    for format, note in linears.NOTES.items():
        linears.quantize([place for place in to_quantize if plan[place.module] == note], format)
    _warn_of_nothing(model, plan, precision, keep is not None)


def _warn_of_nothing(model: object, plan: Plan, precision: str | None, is_sparse: bool) -> None:
    kinds = {record.kind for record in plan.values() if isinstance(record, Patch) or record.is_replaced}
    if not kinds:
        missing = "nothing to replace"
    elif is_sparse and "attention" not in kinds:
        missing = "no attention for keep to act on"
    elif precision == "int8" and kinds.isdisjoint({"attention", "linear"}):
        missing = "nothing to run in INT8"
    elif precision == "int4" and "linear" not in kinds:
        missing = "nothing to run in int4"
    else:
        return
    warnings.warn(f"lanewise.accelerate found {missing} in {type(model).__name__}; see lanewise.report", stacklevel=4)


def _places(model: object) -> list[Place]:
    return trees.once_each(place for name, root in trees.components(model).items() for place in trees.walk(name, root))


def _is_under_accelerated(parent: Place | None) -> bool:
    return parent is not None and any(_ROOT in vars(above.module) for above in parent.lineage())


def report(model: object) -> Report:
    replaced: list[Entry] = []
    left: list[Entry] = []
    for name, module, parent in _places(model):
        record = record_of(module)
        interface_tally: Tally | None = vars(module).get(INTERFACE_TALLY)
        if isinstance(record, Patch):
            obstacle = record.obstacle()
            (left if obstacle else replaced).append(record.tally.entry(name, record.kind, obstacle or record.detail))
        elif interface_tally is not None:
            replaced.append(interface_tally.entry(name, "attention", 'exact, by attn_implementation="lanewise"'))
        elif record is not None:
            (replaced if record.is_replaced else left).append(Tally().entry(name, record.kind, record.detail))
        elif parent is None and not any(map(record_of, module.modules())):
            detail = "accelerate has changed nothing in it" if trees.is_denoiser(name) else "it is not a denoiser"
            left.append(Tally().entry(name, "component", detail))
        elif (kind := _kind(module)) and _is_under_accelerated(parent):
            left.append(Tally().entry(name, kind, "it was added after accelerate"))
    return Report(tuple(replaced), tuple(left))


def restore(model: object) -> None:
    places = _places(model)
    quantized = [place.name for place in places if _is_rounded(record_of(place.module))]
    if quantized:
        raise ValueError(
            f"{quantized[0]} and {len(quantized) - 1} more layers are quantised, and their earlier weights were freed;"
            " load the model again"
        )
    for _, module, _ in places:
        _clear(module)
        _set_schedule(module, None)
        vars(module).pop(_ROOT, None)
