"""How matrices lie in memory. The kernels and the code that allocates for them share this.

The right-hand matrix of a product (weights, K or V) is cut into *panels* of `panel` outputs, each
[inputs / depth, panel, depth]. The left-hand one is cut into *strips* of `tile_rows` rows, each
[inputs / GROUP, tile_rows, GROUP]. One strip times one panel is a tile, which fits in registers.
"""

from dataclasses import astuple, dataclass
from typing import Literal

from hotshoe_cpu.isa import Isa

GROUP = 32
"""Inputs are padded to a multiple of this."""
BLOCK_SIZE = GROUP
"""Tokens in a KV block."""
CHUNK = 256
"""Attention takes a softmax over this many keys at a time, at fixed positions."""
LINE_BYTES = 64
SCRATCH_BYTES = 16 << 20
"""Private to each thread, and committed only where it is used."""

MAX_WIDTH = SCRATCH_BYTES // 4 - GROUP
"""The longest row of logits: one must fit in a thread's scratch memory."""
MAX_INPUTS = SCRATCH_BYTES // 64 - 2 * GROUP
"""Of a linear layer: an expanded panel must fit there too."""
TABLE_BYTES = 16
"""The high bytes that a compressed group's codes stand for."""
SCALES_BYTES = 2 * 4 * BLOCK_SIZE
"""After one head's K and V in an 8-bit cache: a float32 scale for each token of each."""
QUANTIZED_GROUP_BYTES = 64
"""Of one row of an int8 strip: `GROUP` codes, then their scale and sums."""

FLOAT8_FACTOR = 256.0
"""Kernels read a float8 as this many times too small, which is quicker."""

FLOAT_TYPES = ("bfloat16", "float16", "float32")
ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "int8": 1, "float8": 1}


@dataclass(frozen=True)
class Packing:
    """A quantized panel is a series of *spans*: a header of scales, then groups of codes.

    The header has a row of scales, perhaps a row of offsets or zero points, and then any
    multipliers of each subgroup in turn. A group is one or two bit planes, each in rows of
    [panel, depth] bytes.
    """

    bits: int
    values: Literal["integers", "integer_table", "float_table", "float8"]
    scale: str
    """The element type of scales and offsets."""
    subgroup: int = 0
    """Inputs for each multiplier; 0 when there are none."""
    shift: Literal["none", "offsets", "zeros"] = "none"
    multiplier: str = "int8"

    @property
    def is_integer(self) -> bool:
        return self.values in ("integers", "integer_table")

    @property
    def planes(self) -> tuple[int, int]:
        """The bits in the low plane and in the high one."""
        low = 1 << self.bits.bit_length() - 1
        return low, self.bits - low

    @property
    def fills_a_byte(self) -> bool:
        return self.bits == 8 or self.values == "integer_table"

    @property
    def multiplier_rows(self) -> int:
        """In the header, for each group."""
        return self.subgroup and GROUP // self.subgroup * (2 if self.shift == "offsets" else 1)


@dataclass(frozen=True)
class Geometry:
    """Everything that compiled code depends on."""

    isa: Isa
    dtype: str
    narrow: str | None = None
    """The element type of panels, where it is narrower than `dtype`."""
    packing: Packing | None = None

    @property
    def name(self) -> str:
        packing = astuple(self.packing) if self.packing else ()
        return "-".join(map(str, filter(None, (self.isa.name, self.dtype, self.narrow, *packing))))

    @property
    def stored(self) -> str:
        """The element type of panels."""
        return "int8" if self.packing else self.narrow or self.dtype

    @property
    def compresses(self) -> bool:
        """Whether dense panels are as `kernels.compressed` has them. It needs a byte shuffle."""
        return self.stored == "bfloat16" and self.isa.architecture is not None

    @property
    def operand(self) -> str:
        """The element type of strips."""
        if self.packing and self.packing.is_integer:
            return "int8"
        native = self.dtype == "bfloat16" and "avx512bf16" in self.isa.features
        return "bfloat16" if native else "float32"

    @property
    def depth(self) -> int:
        """Products that one instruction adds into a lane."""
        return 4 // ELEMENT_BYTES[self.operand]

    @property
    def tile_rows(self) -> int:
        # Integer sums are scaled and stored after every group. More than a dozen at a time
        # would wait for the stores.
        rows = self.isa.tile_rows
        return min(rows, 6) if self.operand == "int8" else rows

    @property
    def panel(self) -> int:
        return self.isa.lanes * self.isa.tile_columns

    @property
    def strip_row_bytes(self) -> int:
        """Of one row of a strip, for each group."""
        return QUANTIZED_GROUP_BYTES if self.operand == "int8" else 4 * GROUP // self.depth

    @property
    def multiplier_row_bytes(self) -> int:
        assert self.packing
        return self.panel * ELEMENT_BYTES[self.packing.multiplier]

    def header(self, span: int) -> tuple[int, int, int]:
        """Where a header's second row and its multipliers begin, and its size, in bytes."""
        assert self.packing
        row = self.panel * ELEMENT_BYTES[self.packing.scale]
        fixed = row + {"none": 0, "offsets": row, "zeros": self.panel}[self.packing.shift]
        size = fixed + span * self.packing.multiplier_rows * self.multiplier_row_bytes
        return row, fixed, round_up(size, 4 * self.isa.lanes)

    @property
    def compressed_group_bytes(self) -> int:
        """A low byte and a 4-bit code for each weight."""
        return GROUP * self.panel * 3 // 2

    @property
    def spill_bytes(self) -> int:
        """The high bytes of a group that cannot be compressed."""
        return GROUP * self.panel if self.compresses else 0

    def dense_panel_size(self, num_groups: int) -> int:
        """In elements."""
        if not self.compresses:
            return num_groups * GROUP * self.panel
        tables = round_up(num_groups * TABLE_BYTES, LINE_BYTES)
        return (num_groups * self.compressed_group_bytes + tables) // 2

    def summary_size(self, head_size: int) -> int:
        """Floats in one query's softmax summary: weighted values, then a register each for the
        largest score and the sum of the weights."""
        return round_up(head_size, GROUP) + 2 * self.isa.lanes


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
