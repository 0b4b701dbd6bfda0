"""The input of one step."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Batch:
    """New tokens of one or more sequences, laid end to end.

    Sequence `s` owns rows `offsets[s]:offsets[s + 1]` (at least one), at positions counted from
    `past[s]`. Position `p` is cached in page `pages[s, p // page_size]`; entries past a
    sequence's last page are not read.

    Recurrent layers go on from the state in slot `states[s, 0]`, or from nothing if `past[s]` is
    0, and leave theirs in slot `states[s, 1]`, which no other sequence may name. Without `states`,
    both are slot `s`.
    """

    tokens: NDArray[np.int32]  # [rows]
    offsets: NDArray[np.int32]  # [sequences + 1]
    past: NDArray[np.int32]  # [sequences]
    pages: NDArray[np.int32]  # [sequences, longest page table]
    outputs: NDArray[np.int32]  # rows that need logits; may be empty
    states: NDArray[np.int32] | None = None  # [sequences, 2]
