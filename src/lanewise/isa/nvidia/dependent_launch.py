"""Overlapping the start of a kernel, launched with `pdl=True`, with the end of the one before it."""

from lanewise.isa.record import Form, Sync, instruction

__all__ = ["griddepcontrol_launch_dependents", "griddepcontrol_wait"]


@instruction("sm_90+")
def griddepcontrol_launch_dependents() -> Form:
    """Let the next kernel start, once every block of this one has said so or ended."""
    return Form("griddepcontrol.launch_dependents;", syncs=(Sync("arrive", "gpu", "relaxed", "grid"),))


@instruction("sm_90+")
def griddepcontrol_wait() -> Form:
    """Wait until the previous kernel has ended and its writes are visible."""
    return Form("griddepcontrol.wait;", syncs=(Sync("wait", "gpu", "acquire", "grid"),))
