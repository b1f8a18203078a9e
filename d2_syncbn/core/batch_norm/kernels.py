"""Triton kernels for the steps of `portable.Portable`. Only `fused.Fused` launches them.

An activation is read as (samples, channels, width), where channels_last has a width of 1. The
width is padded to whole runs of RUN adjacent values, and a tile holds BLOCK_P / RUN consecutive
runs of BLOCK_C channels. Offsets are 64-bit. Sums take two stages in a fixed order, with no atomic
adds, so the same input gives the same bits.

Of the sizes that vary with the image, Triton specialises only on whether 16 divides the width.
"""

import triton
import triton.language as tl


@triton.jit
def _place(channels, BLOCK_C: tl.constexpr):
    """This program's channels, and its number among the programs that share them."""
    blocks = tl.cdiv(channels, BLOCK_C)
    program = tl.program_id(0)
    return (program % blocks) * BLOCK_C + tl.arange(0, BLOCK_C), program // blocks


@triton.jit
def _tile(tile, c, samples, channels, width, RUN: tl.constexpr, BLOCK_P: tl.constexpr):
    """A tile's offsets and its mask."""
    lanes = tl.arange(0, BLOCK_P)
    if RUN == 1:
        sample = tile.to(tl.int64) * BLOCK_P + lanes
        offsets = (sample * channels)[None, :] + c[:, None]
        inside = sample < samples
    else:
        run = tile * (BLOCK_P // RUN) + lanes // RUN
        per_sample = tl.cdiv(width, RUN)
        sample = run // per_sample
        column = (run - sample * per_sample).to(tl.int64) * RUN + lanes % RUN
        start = sample.to(tl.int64) * channels * width + column
        offsets = start[None, :] + (c.to(tl.int64) * width)[:, None]
        inside = (sample < samples) & (column < width)
    return offsets, (c < channels)[:, None] & inside[None, :]


@triton.jit
def _values_before(tile, samples, width, RUN: tl.constexpr, BLOCK_P: tl.constexpr):
    """The number of a channel's values in the tiles before this one."""
    runs = tile.to(tl.int64) * (BLOCK_P // RUN)
    per_sample = tl.cdiv(width, RUN)
    before = runs // per_sample * width + runs % per_sample * RUN
    return tl.minimum(before, samples.to(tl.int64) * width)


@triton.jit
def _load(pointer, offsets, mask):
    return tl.load(pointer + offsets, mask, 0.0).to(tl.float32)


@triton.jit
def _store_parts(parts, part, c, channels, first, second):
    row = parts + part.to(tl.int64) * 2 * channels
    tl.store(row + c, first, c < channels)
    tl.store(row + channels + c, second, c < channels)


@triton.jit
def _add_parts(parts, num_parts, c, channels, BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr):
    """The float64 sums of a (num_parts, 2, channels) tensor over its first dimension."""
    first = tl.zeros([BLOCK_P, BLOCK_C], tl.float64)
    second = tl.zeros([BLOCK_P, BLOCK_C], tl.float64)
    for start in range(0, num_parts, BLOCK_P):
        part = start + tl.arange(0, BLOCK_P)
        pointers = parts + part.to(tl.int64)[:, None] * 2 * channels + c[None, :]
        mask = (part < num_parts)[:, None] & (c < channels)[None, :]
        first += tl.load(pointers, mask, 0.0)
        second += tl.load(pointers + channels, mask, 0.0)
    return tl.sum(first, 0), tl.sum(second, 0)


@triton.jit
def _invstd(var, c, channels, eps):
    return tl.rsqrt(_load(var, c, c < channels) + tl.cast(eps, tl.float32))


@triton.jit
def _variance(square, mean):
    var = square - mean * mean
    return tl.where(var < 0, 0.0, var)  # tl.maximum would drop a NaN


@triton.jit
def _not_finite(mean, var):
    return tl.where(tl.abs(mean + var) < float("inf"), 0, 1)


@triton.jit(do_not_specialize=["samples", "tiles", "steps"])
def sum_powers(
    x, parts, tiles, steps, samples, channels, width,
    RUN: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    """Sum x and x^2 over ``steps`` tiles.

    The float32 sums are of deviations from the first tile's mean, so a large mean does not cancel.
    """
    c, part = _place(channels, BLOCK_C)
    first = part * steps
    before = _values_before(first, samples, width, RUN, BLOCK_P)
    in_first = _values_before(first + 1, samples, width, RUN, BLOCK_P) - before
    n = (_values_before(first + steps, samples, width, RUN, BLOCK_P) - before).to(tl.float64)
    offsets, mask = _tile(first, c, samples, channels, width, RUN, BLOCK_P)
    values = _load(x, offsets, mask)
    centre = tl.sum(values, 1) / in_first.to(tl.float32)
    linear = tl.where(mask, values - centre[:, None], 0.0)
    square = linear * linear
    for step in range(1, tl.minimum(steps, tiles - first)):
        offsets, mask = _tile(first + step, c, samples, channels, width, RUN, BLOCK_P)
        deviation = tl.where(mask, _load(x, offsets, mask) - centre[:, None], 0.0)
        linear += deviation
        square += deviation * deviation
    shift = centre.to(tl.float64)
    total = tl.sum(linear, 1).to(tl.float64)
    squares = tl.sum(square, 1).to(tl.float64) + shift * (2 * total + n * shift)
    _store_parts(parts, part, c, channels, total + n * shift, squares)


@triton.jit(do_not_specialize=["num_parts", "count", "weight"])
def write_message(
    parts, mean, var, message, num_parts, count, weight, channels,
    BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    """Add up what `sum_powers` wrote, into this rank's moments and its message."""
    c, _ = _place(channels, BLOCK_C)
    total, squares = _add_parts(parts, num_parts, c, channels, BLOCK_C, BLOCK_P)
    n = tl.maximum(count, 1).to(tl.float64)
    w = weight.to(tl.float64)
    first = total / n
    second = squares / n
    tl.store(mean + c, first, c < channels)
    tl.store(var + c, _variance(second, first), c < channels)
    tl.store(message + 1 + c, first * w, c < channels)
    tl.store(message + 1 + channels + c, second * w, c < channels)
    if tl.program_id(0) == 0:
        tl.store(message, w)
        tl.store(message + 1 + 2 * channels, 0.0)  # see `paths.Fallback`


@triton.jit
def _pooled(sums, own_mean, own_var, c, channels):
    total = tl.load(sums)
    inside = c < channels
    mean = tl.load(sums + 1 + c, inside, 0.0) / tl.maximum(total, 1.0)
    var = _variance(tl.load(sums + 1 + channels + c, inside, 0.0) / tl.maximum(total, 1.0), mean)
    mean = tl.where(total > 0, mean, tl.load(own_mean + c, inside, 0.0))
    return mean, tl.where(total > 0, var, tl.load(own_var + c, inside, 0.0))


@triton.jit
def _move_towards(running, target, rate, mask):
    old = tl.load(running, mask, 0.0).to(tl.float64)
    new = old + rate * (target - old)
    if running.dtype.element_ty != tl.float64:
        new = new.to(tl.float32)  # there is no direct conversion to bfloat16
    tl.store(running, new, mask)


@triton.jit(do_not_specialize=["count", "weight"])
def finish(
    sums, own_mean, own_var, mean, var, share, count, weight, channels,
    running_mean, running_var, batches, momentum, UNBIASED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`Portable.finish`. It is one program, since any non-finite channel cancels the update."""
    total = tl.load(sums)
    values = tl.maximum(total, 1.0) * tl.maximum(count, 1).to(tl.float64)
    tl.store(share, weight.to(tl.float64) / values)
    bad = tl.zeros([BLOCK], tl.int32)
    for start in range(0, channels, BLOCK):
        c = start + tl.arange(0, BLOCK)
        m, v = _pooled(sums, own_mean, own_var, c, channels)
        tl.store(mean + c, m, c < channels)
        tl.store(var + c, v, c < channels)
        bad += _not_finite(m, v)
    if running_mean is not None:  # noqa: SIM102 (this one is decided at compile time)
        if (tl.sum(bad) == 0) & (total > 0):
            seen = tl.load(batches) + 1
            rate = 1 / seen.to(tl.float64) if momentum is None else momentum
            for start in range(0, channels, BLOCK):
                c = start + tl.arange(0, BLOCK)
                m, v = _pooled(sums, own_mean, own_var, c, channels)
                if UNBIASED:
                    v *= total / tl.maximum(total - 1, 1.0)
                _move_towards(running_mean + c, m, rate, c < channels)
                _move_towards(running_var + c, v, rate, c < channels)
            tl.debug_barrier()  # every warp has read the old count
            tl.store(batches, seen)


@triton.jit(do_not_specialize=["samples"])
def normalize(
    x, y, mean, var, weight, bias, eps, samples, channels, width,
    RUN: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    c, tile = _place(channels, BLOCK_C)
    offsets, mask = _tile(tile, c, samples, channels, width, RUN, BLOCK_P)
    values = _load(x, offsets, mask)
    scale = _invstd(var, c, channels, eps)
    if weight is not None:
        scale *= _load(weight, c, c < channels)
    values = (values - _load(mean, c, c < channels)[:, None]) * scale[:, None]
    if bias is not None:
        values += _load(bias, c, c < channels)[:, None]
    tl.store(y + offsets, values, mask)


@triton.jit(do_not_specialize=["samples", "tiles", "steps"])
def sum_gradients(
    grad, x, mean, parts, tiles, steps, samples, channels, width,
    RUN: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    """Sum grad * (x - mean) and grad over ``steps`` tiles."""
    c, part = _place(channels, BLOCK_C)
    first = part * steps
    centre = _load(mean, c, c < channels)[:, None]
    product = tl.zeros([BLOCK_C, BLOCK_P], tl.float32)
    plain = tl.zeros([BLOCK_C, BLOCK_P], tl.float32)
    for step in range(0, tl.minimum(steps, tiles - first)):
        offsets, mask = _tile(first + step, c, samples, channels, width, RUN, BLOCK_P)
        g = _load(grad, offsets, mask)
        product += g * (_load(x, offsets, mask) - centre)
        plain += g
    _store_parts(parts, part, c, channels, tl.sum(product, 1), tl.sum(plain, 1))


@triton.jit(do_not_specialize=["num_parts"])
def write_gradients(
    parts, var, grad_weight, grad_bias, message, eps, num_parts, channels,
    BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    """Add up what `sum_gradients` wrote, into the parameters' gradients and the message."""
    c, _ = _place(channels, BLOCK_C)
    product, plain = _add_parts(parts, num_parts, c, channels, BLOCK_C, BLOCK_P)
    sum_gz = product.to(tl.float32) * _invstd(var, c, channels, eps)
    sum_g = plain.to(tl.float32)
    tl.store(grad_weight + c, sum_gz, c < channels)
    tl.store(grad_bias + c, sum_g, c < channels)
    tl.store(message + c, sum_gz, c < channels)
    tl.store(message + channels + c, sum_g, c < channels)


@triton.jit(do_not_specialize=["samples"])
def input_gradient(
    grad, x, result, mean, var, share, weight, sums, eps, samples, channels, width,
    RUN: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    c, tile = _place(channels, BLOCK_C)
    offsets, mask = _tile(tile, c, samples, channels, width, RUN, BLOCK_P)
    g = _load(grad, offsets, mask)
    values = _load(x, offsets, mask)
    invstd = _invstd(var, c, channels, eps)
    each = tl.load(share).to(tl.float32)
    slope = _load(sums, c, c < channels) * each * invstd
    offset = _load(sums + channels, c, c < channels) * each
    scale = invstd
    if weight is not None:
        scale *= _load(weight, c, c < channels)
    deviation = values - _load(mean, c, c < channels)[:, None]
    g -= offset[:, None] + deviation * slope[:, None]
    tl.store(result + offsets, g * scale[:, None], mask)


@triton.jit(do_not_specialize=["count"])
def accumulate(weight, mean, var, dropped, own_mean, own_var, count, channels, BLOCK: tl.constexpr):
    """`moments.merge` in place. One program, for the same reason as `finish`."""
    bad = tl.zeros([BLOCK], tl.int32)
    for start in range(0, channels, BLOCK):
        c = start + tl.arange(0, BLOCK)
        inside = c < channels
        bad += _not_finite(tl.load(own_mean + c, inside, 0.0), tl.load(own_var + c, inside, 0.0))
    if tl.sum(bad) == 0:
        total = tl.load(weight) + count.to(tl.float64)
        share = count.to(tl.float64) / tl.maximum(total, 1.0)
        for start in range(0, channels, BLOCK):
            c = start + tl.arange(0, BLOCK)
            inside = c < channels
            old = tl.load(mean + c, inside, 0.0)
            delta = tl.load(own_mean + c, inside, 0.0) - old
            kept = (1 - share) * (tl.load(var + c, inside, 0.0) + share * delta * delta)
            tl.store(var + c, kept + share * tl.load(own_var + c, inside, 0.0), inside)
            tl.store(mean + c, old + share * delta, inside)
        tl.debug_barrier()  # every warp has read the old weight
        tl.store(weight, total)
    else:
        tl.store(dropped, tl.load(dropped) + 1)
