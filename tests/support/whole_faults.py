"""Faults in a whole quantized tensor, each with the cause that `compare` should name."""

import numpy as np

from tests.support.scalar_arithmetic import spread

AWQ = np.array([0, 2, 4, 6, 1, 3, 5, 7])


def shuffled(q, order, axis):
    length = q.codes.shape[axis]
    if length % len(order):
        return None
    return q.but(
        codes=q.codes.take(np.arange(length).reshape(-1, len(order))[:, order].ravel(), axis)
    )


def one_in(shape, period):
    return np.arange(np.prod(shape)).reshape(shape) % period == 0


def other_sign(q):
    half = 2 ** (q.bits - 1)
    return q.but(codes=q.codes % (2 * half) if q.signed else (q.codes + half) % (2 * half) - half)


def flipped_top_bit(q):
    half = 2 ** (q.bits - 1)
    return q.but(codes=(q.codes % (2 * half)) - half if q.signed else q.codes ^ half)


def varied(q):
    return q.scale * np.random.default_rng(1).choice([0.3, 0.5, 2, 3], q.scale.shape)


def zeroed_rows(q):
    zero = spread(q.zero_point, q.codes.shape, q.block)
    return q.but(
        codes=np.where(np.arange(q.codes.size).reshape(zero.shape) < zero.size / 2, q.codes, zero)
    )


FAULTS = {
    "dropped scale": ("wrong_scale", lambda q: q.but(scale=np.ones_like(q.scale))),
    "inverted scale": ("wrong_scale", lambda q: q.but(scale=1 / q.scale)),
    "negated scale": ("wrong_scale", lambda q: q.but(scale=-q.scale)),
    "scale applied twice": ("wrong_scale", lambda q: q.but(scale=q.scale**2)),
    "half the scale": ("wrong_scale", lambda q: q.but(scale=q.scale / 2)),
    "scale times 1.1": (
        "wrong_scale",
        lambda q: q.but(scale=q.scale * 1.1) if q.bits == 8 else None,
    ),
    "scale times 1.25": ("wrong_scale", lambda q: q.but(scale=q.scale * 1.25)),
    "each scale wrong": ("wrong_scale", lambda q: q.but(scale=varied(q))),
    "some scales wrong": (
        "wrong_scale",
        lambda q: q.but(scale=q.scale * (1 + 3 * one_in(q.scale.shape, 7))),
    ),
    "bare codes": (
        "wrong_scale",
        lambda q: q.but(scale=np.ones_like(q.scale), zero_point=0 * q.zero_point),
    ),
    "dropped zero point": (
        "wrong_zero_point",
        lambda q: None if q.signed else q.but(zero_point=0 * q.zero_point),
    ),
    "zero point plus one": ("wrong_zero_point", lambda q: q.but(zero_point=q.zero_point + 1)),
    "zero point minus one": ("wrong_zero_point", lambda q: q.but(zero_point=q.zero_point - 1)),
    "some zero points wrong": (
        "wrong_zero_point",
        lambda q: q.but(zero_point=q.zero_point + one_in(q.scale.shape, 3)),
    ),
    "other sign": ("wrong_signedness", other_sign),
    "flipped top bit": ("wrong_signedness", flipped_top_bit),
    "swapped nibbles": ("nibble_order", lambda q: shuffled(q, [1, 0], -1)),
    "swapped nibbles down": ("nibble_order", lambda q: shuffled(q, [1, 0], 0)),
    "AWQ order": ("nibble_order", lambda q: shuffled(q, AWQ, -1)),
    "AWQ order down": ("nibble_order", lambda q: shuffled(q, AWQ, 0)),
    "AWQ order undone twice": ("nibble_order", lambda q: shuffled(q, np.argsort(AWQ), -1)),
    "zeros": ("all_zero", lambda q: q.but(scale=0 * q.scale)),
    "half zeros": ("all_zero", zeroed_rows),
}
