"""NVIDIA instructions: the PTX manual's name with `_` for `.`, operands in its order and modifiers as keywords."""

from lanewise.frontend.trace import current as _current
from lanewise.isa import async_copy as _async_copy
from lanewise.isa import atomics as _atomics
from lanewise.isa import barriers as _barriers
from lanewise.isa import bulk_copy as _bulk_copy
from lanewise.isa import cluster as _cluster
from lanewise.isa import dependent_launch as _dependent_launch
from lanewise.isa import loads as _loads
from lanewise.isa import matrix_moves as _matrix_moves
from lanewise.isa import mbarrier as _mbarrier
from lanewise.isa import mma as _mma
from lanewise.isa import packed as _packed
from lanewise.isa import record as _record
from lanewise.isa import scheduling as _scheduling
from lanewise.isa import tcgen05 as _tcgen05
from lanewise.isa import tcgen05_products as _tcgen05_products
from lanewise.isa import tensor_copy as _tensor_copy
from lanewise.isa import warp as _warp
from lanewise.isa import wgmma as _wgmma
from lanewise.isa.async_copy import *
from lanewise.isa.atomics import *
from lanewise.isa.barriers import *
from lanewise.isa.bulk_copy import *
from lanewise.isa.cluster import *
from lanewise.isa.dependent_launch import *
from lanewise.isa.loads import *
from lanewise.isa.matrix_moves import *
from lanewise.isa.mbarrier import *
from lanewise.isa.mma import *
from lanewise.isa.packed import *
from lanewise.isa.scheduling import *
from lanewise.isa.tcgen05 import *
from lanewise.isa.tcgen05_products import *
from lanewise.isa.tensor_copy import *
from lanewise.isa.warp import *
from lanewise.isa.wgmma import *

__all__ = ["setmaxnreg"]
__all__ += _async_copy.__all__
__all__ += _atomics.__all__
__all__ += _barriers.__all__
__all__ += _bulk_copy.__all__
__all__ += _cluster.__all__
__all__ += _dependent_launch.__all__
__all__ += _loads.__all__
__all__ += _matrix_moves.__all__
__all__ += _mbarrier.__all__
__all__ += _mma.__all__
__all__ += _packed.__all__
__all__ += _scheduling.__all__
__all__ += _tcgen05.__all__
__all__ += _tcgen05_products.__all__
__all__ += _tensor_copy.__all__
__all__ += _warp.__all__
__all__ += _wgmma.__all__


@_record.instruction("sm_90a sm_100a sm_103a sm_107a sm_110a")
def setmaxnreg(count: int, *, action: str) -> _record.Form:
    """A whole warpgroup gives registers to the block ("dec") or takes them ("inc"), leaving `count` to each thread.

    `count` is a multiple of 8 from 24 to 256. Threads start with the kernel's `max_registers`, which must be set.
    "inc" waits until other warpgroups have given up enough.
    """
    return _scheduling.register_handover(count, action, _current().function)
