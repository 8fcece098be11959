"""The families of JAX's primitives that passes may rely on. Any other primitive is opaque."""

ELEMENTWISE = frozenset(
    """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max
    min mul mulhi ne neg nextafter not one_minus_square or polygamma population_count pow real
    reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square sub tan tanh tanpi
    xor zeta
    """.split()  # noqa: SIM905
)
"""Each element of the result depends on the same element of each operand, or on a scalar."""

ADDITIONS = frozenset(["add", "add_any", "sub"])

RESHAPED_BY_READERS = ELEMENTWISE | {"dot_general", "conv_general_dilated", "reduce_sum"}
"""XLA rewrites these by who reads them: it even turns a matrix product round, or joins two sums."""

SAME_BUFFER = frozenset(["copy", "name", "stop_gradient"])
"""XLA gives their result no memory of its own."""

IDENTITIES = SAME_BUFFER | frozenset(["pvary", "diskvjp_retype", "diskvjp_rounded", "sampled"])

MOVES = IDENTITIES | frozenset(
    """
    broadcast_in_dim concatenate dynamic_slice iota pad reshape rev slice split squeeze stack tile
    transpose unstack
    """.split()  # noqa: SIM905
)
"""They only arrange elements."""

REDUCTIONS = frozenset(
    ["reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or"]
)

SELECTIONS = frozenset(["reduce_max", "reduce_min", "cummax", "cummin", "sort", "top_k"])
"""Their results are some of their operand's elements, which a program may look for by equality."""

FUSIBLE = ELEMENTWISE | MOVES | {"gather"}
"""XLA computes these where they are read, and keeps no array for them."""

READ_IN_PLACE = FUSIBLE | REDUCTIONS | {"optimization_barrier", "dynamic_update_slice"}
"""XLA needs no array for an operand of these."""

LINEAR = (MOVES - {"iota"}) | frozenset(
    """
    add add_any sub neg reduce_sum cumsum fft real imag complex conj convert_element_type select_n
    gather scatter scatter-add scatter-sub dynamic_update_slice reduce_window_sum ppermute psum
    psum_invariant all_gather all_to_all sharding_constraint reshard device_put optimization_barrier
    """.split()  # noqa: SIM905
)
"""They are linear in all their float operands together, so their derivatives keep no floats."""

DRAW, PASS, SETTLE, ADVANCE = "diskvjp_draw", "diskvjp_pass", "diskvjp_settle", "diskvjp_advance"
"""Ours, for running sums."""

PICK = "diskvjp_pick"
"""Ours, which copies a few windows between a frame and an array of all the windows."""

FORWARDED = {DRAW: 1, PASS: 2}
"""How many of a primitive's first results are just its first operands."""

NEVER_ROUND = MOVES | {"gather", "abs", "neg"}
"""They never round, so any two copies of one give the same bits."""

SMOOTH = MOVES | frozenset(
    """
    add add_any complex conj conv_general_dilated cos cumsum dot_general fft gather imag mul neg
    real reduce_sum reduce_window_sum scatter-add select_n sin square sub
    """.split()  # noqa: SIM905
)
"""One bit more in a float operand changes their value and their derivative only slightly.

`exp` and `tanh` are not among them: programs give those huge operands, to make a step of them.
"""
