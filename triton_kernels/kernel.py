"""The copy kernel. `table.py` describes what it reads. Importing this module imports Triton."""

# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads parameter annotations itself, and a kernel's values have no Python types.

from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from .table import SLOT_RUN, Header, Step, Tuning

# A kernel can see no global but a constexpr.
_SLOT_RUN = tl.constexpr(SLOT_RUN)
_FILL = tl.constexpr(Header.FILL.value)
_TARGET = tl.constexpr(Header.TARGET.value)
_SOURCE = tl.constexpr(Header.SOURCE.value)
_TARGET_SLOT = tl.constexpr(Header.TARGET_SLOT.value)
_SOURCE_SLOT = tl.constexpr(Header.SOURCE_SLOT.value)
_FIRST_BLOCK = tl.constexpr(Header.FIRST_BLOCK.value)
_NBYTES = tl.constexpr(Header.NBYTES.value)
_BLOCK_NBYTES = tl.constexpr(Header.BLOCK_NBYTES.value)
_GRAIN = tl.constexpr(Header.GRAIN.value)
_PADDED = tl.constexpr(Header.PADDED.value)
_TILE_STEPS = tl.constexpr(Header.TILE_STEPS.value)
_TILE_WIDTH = tl.constexpr(Header.TILE_WIDTH.value)
_TILE_HEIGHT = tl.constexpr(Header.TILE_HEIGHT.value)
_TILE_TARGET_STRIDE = tl.constexpr(Header.TILE_TARGET_STRIDE.value)
_TILE_SOURCE_STRIDE = tl.constexpr(Header.TILE_SOURCE_STRIDE.value)
_HEADER_WORDS = tl.constexpr(Header.WORDS.value)
_MAGIC = tl.constexpr(Step.MAGIC.value)
_SHIFT = tl.constexpr(Step.SHIFT.value)
_TARGET_JUMP = tl.constexpr(Step.TARGET.value)
_SOURCE_JUMP = tl.constexpr(Step.SOURCE.value)
_ROW_JUMP = tl.constexpr(Step.ROW.value)
_COLUMN_JUMP = tl.constexpr(Step.COLUMN.value)
_STEP_WORDS = tl.constexpr(Step.WORDS.value)


@triton.jit
def _resolve(address, slot, addresses):
    # Kernel arguments cannot be indexed: a branch finds the slot's run, and each of its members is tried in turn.
    slot = slot.to(tl.int32)
    for run in tl.static_range(len(addresses) // _SLOT_RUN):
        if slot & (_SLOT_RUN << run):
            chosen = addresses[run * _SLOT_RUN]
            for index in tl.static_range(1, _SLOT_RUN):
                chosen = tl.where(slot & (_SLOT_RUN - 1) == index, addresses[run * _SLOT_RUN + index], chosen)
            address += chosen
    return address


@triton.jit
def _locate(position, step):
    """The offsets of a position in the target and in the source, and its row and column."""
    target, source, quotient = position, position, position
    row, column = position * 0, position * 0
    magic = tl.load(step + _MAGIC).to(tl.uint64)
    # Ended by a zero and not by a count: ptxas unrolls a counted loop, and then spills registers.
    while magic != 0:
        shift = tl.load(step + _SHIFT).to(tl.uint64)
        quotient = (tl.umulhi(quotient.to(tl.uint64) << 1, magic) >> shift).to(tl.int64)
        target += quotient * tl.load(step + _TARGET_JUMP)
        source += quotient * tl.load(step + _SOURCE_JUMP)
        row += quotient * tl.load(step + _ROW_JUMP)
        column += quotient * tl.load(step + _COLUMN_JUMP)
        step += _STEP_WORDS
        magic = tl.load(step + _MAGIC).to(tl.uint64)
    return target, source, row, column


@triton.jit
def _move(targets, sources, inside, WORD: tl.constexpr):
    words = tl.load(sources.to(tl.pointer_type(WORD)), mask=inside)
    tl.store(targets.to(tl.pointer_type(WORD)), words, mask=inside)


@triton.jit
def _move_vectors(targets, sources, inside):
    # The hint counts only after the cast, and the mask must be visibly constant over each vector.
    targets = tl.multiple_of(targets.to(tl.pointer_type(tl.int32)), [16, 16])
    sources = tl.multiple_of(sources.to(tl.pointer_type(tl.int32)), [16, 16])
    words = tl.arange(0, 4)[None, :]
    tl.store(targets + words, tl.load(sources + words, mask=inside), mask=inside)


@triton.jit
def _copy_span(header, block, target, source, width, rows, LANES: tl.constexpr):
    """Copy one block's share of the bytes, `width` at a time."""
    block_nbytes = tl.load(header + _BLOCK_NBYTES)
    start = block * block_nbytes
    end = tl.minimum(start + block_nbytes, tl.load(header + _NBYTES))
    rows = tl.where(tl.load(header + _PADDED) != 0, rows, 1)
    fill = (header + _FILL).to(tl.int64)
    lanes = tl.arange(0, LANES)[:, None]
    while start < end:
        position = start + lanes * width
        inside = position < end
        targets, sources, row, _ = _locate(position, header + _HEADER_WORDS)
        targets += target
        # Padding is a copy too, from the header.
        sources = tl.where(row < rows, source + sources, fill + (position & 15))
        # Tests of a bit, the commonest first: equalities would compile to an indirect jump.
        if width & 16:
            _move_vectors(targets, sources, inside)
        elif width & 8:
            _move(targets, sources, inside, tl.int64)
        elif width & 4:
            _move(targets, sources, inside, tl.int32)
        elif width & 2:
            _move(targets, sources, inside, tl.int16)
        else:
            _move(targets, sources, inside, tl.int8)
        start += LANES * width


@triton.jit
def _move_tile(header, target, source, height, width, WORD: tl.constexpr, TILE: tl.constexpr):
    # Each side is visibly contiguous along its own dimension, so Triton turns the tile in shared memory.
    down, across = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    inside = (down < height) & (across < width)
    sources = source.to(tl.pointer_type(WORD)) + across * tl.load(header + _TILE_SOURCE_STRIDE) + down
    targets = target.to(tl.pointer_type(WORD)) + down * tl.load(header + _TILE_TARGET_STRIDE) + across
    tl.store(targets, tl.load(sources, mask=inside), mask=inside)


@triton.jit
def _copy_tile(header, block, target, source, itemsize, TILE: tl.constexpr):
    target_offset, source_offset, row, column = _locate(block, header + tl.load(header + _TILE_STEPS))
    target += target_offset
    source += source_offset
    height = tl.minimum(tl.load(header + _TILE_HEIGHT) - row, TILE).to(tl.int32)
    width = tl.minimum(tl.load(header + _TILE_WIDTH) - column, TILE).to(tl.int32)
    if itemsize & 8:
        _move_tile(header, target, source, height, width, tl.int64, TILE)
    elif itemsize & 4:
        _move_tile(header, target, source, height, width, tl.int32, TILE)
    elif itemsize & 2:
        _move_tile(header, target, source, height, width, tl.int16, TILE)
    else:
        _move_tile(header, target, source, height, width, tl.int8, TILE)


@triton.jit
def graphtrack_copy(table, blocks, rows, addresses, LANES: tl.constexpr, TILE: tl.constexpr):
    """`table` and `blocks` are addresses, as integers. A `TILE` of 0 leaves the tiled path out."""
    block = tl.program_id(0)
    header = table.to(tl.pointer_type(tl.int64)) + tl.load(blocks.to(tl.pointer_type(tl.int32)) + block)
    block = block.to(tl.int64) - tl.load(header + _FIRST_BLOCK)
    target = _resolve(tl.load(header + _TARGET), tl.load(header + _TARGET_SLOT), addresses)
    source = _resolve(tl.load(header + _SOURCE), tl.load(header + _SOURCE_SLOT), addresses)
    # The lowest set bit: the widest access that the layouts and this launch's addresses allow.
    grain = tl.load(header + _GRAIN).to(tl.int32)
    width = (target | source).to(tl.int32) | grain
    width &= -width
    if TILE == 0:
        _copy_span(header, block, target, source, width, rows, LANES)
    elif (tl.load(header + _TILE_STEPS) > 0) & (width == grain):
        _copy_tile(header, block, target, source, width, TILE)
    else:
        _copy_span(header, block, target, source, width, rows, LANES)


def compile_kernel(capability: int, slots: int, tiled: bool, tuning: Tuning) -> Any:
    """Compile for, say, capability 90. It takes neither a GPU nor a C compiler."""
    constants = {"LANES": tuning.lanes, "TILE": tuning.tile if tiled else 0}
    # Spelled out, because `kernel[grid]` would specialise on each address's value and alignment.
    signature = {"table": "i64", "blocks": "i64", "rows": "i64", "addresses": ("i64",) * slots}
    source = ASTSource(graphtrack_copy, signature | dict.fromkeys(constants, "constexpr"), constants)
    # There is no floating point here, and Triton 3.9 warns unless it is told whether to fuse any.
    options = {"num_warps": tuning.warps, "enable_fp_fusion": False}
    if capability >= 90 and tuning == Tuning() and tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9):
        options["maxnreg"] = 64  # left alone, its ptxas aims at 56 and spills
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
