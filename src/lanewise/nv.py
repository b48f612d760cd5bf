"""NVIDIA instructions: the PTX manual's name with `_` for `.`, operands in its order and modifiers as keywords."""

from lanewise.frontend.trace import current as _current
from lanewise.isa import atomics as _atomics
from lanewise.isa import loads as _loads
from lanewise.isa import record as _record
from lanewise.isa.atomics import *
from lanewise.isa.loads import *
from lanewise.isa.nvidia import async_copy as _async_copy
from lanewise.isa.nvidia import barriers as _barriers
from lanewise.isa.nvidia import bulk_copy as _bulk_copy
from lanewise.isa.nvidia import cluster as _cluster
from lanewise.isa.nvidia import dependent_launch as _dependent_launch
from lanewise.isa.nvidia import matrix_moves as _matrix_moves
from lanewise.isa.nvidia import mbarrier as _mbarrier
from lanewise.isa.nvidia import mma as _mma
from lanewise.isa.nvidia import packed as _packed
from lanewise.isa.nvidia import scheduling as _scheduling
from lanewise.isa.nvidia import tcgen05 as _tcgen05
from lanewise.isa.nvidia import tcgen05_mma as _tcgen05_mma
from lanewise.isa.nvidia import tensor_copy as _tensor_copy
from lanewise.isa.nvidia import tensor_map as _tensor_map
from lanewise.isa.nvidia import warp as _warp
from lanewise.isa.nvidia import wgmma as _wgmma
from lanewise.isa.nvidia.async_copy import *
from lanewise.isa.nvidia.barriers import *
from lanewise.isa.nvidia.bulk_copy import *
from lanewise.isa.nvidia.cluster import *
from lanewise.isa.nvidia.dependent_launch import *
from lanewise.isa.nvidia.matrix_moves import *
from lanewise.isa.nvidia.mbarrier import *
from lanewise.isa.nvidia.mma import *
from lanewise.isa.nvidia.packed import *
from lanewise.isa.nvidia.scheduling import *
from lanewise.isa.nvidia.tcgen05 import *
from lanewise.isa.nvidia.tcgen05_mma import *
from lanewise.isa.nvidia.tensor_copy import *
from lanewise.isa.nvidia.tensor_map import *
from lanewise.isa.nvidia.warp import *
from lanewise.isa.nvidia.wgmma import *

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
__all__ += _tcgen05_mma.__all__
__all__ += _tensor_copy.__all__
__all__ += _tensor_map.__all__
__all__ += _warp.__all__
__all__ += _wgmma.__all__


@_record.instruction("sm_90a sm_100a sm_103a sm_107a sm_110a")
def setmaxnreg(count: int, *, action: str) -> _record.Form:
    """A whole warpgroup gives registers to the block ("dec") or takes them ("inc"), leaving `count` to each thread.

    `count` is a multiple of 8 from 24 to 256. Threads start with the kernel's `max_registers`, which must be set.
    "inc" waits until other warpgroups have given up enough.
    """
    return _scheduling.register_handover(count, action, _current().function)
