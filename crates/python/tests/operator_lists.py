"""The operators of PyTorch's database whose samples do not all give the plain loop's numbers in a cell."""

# Some or all of their samples raise NotImplementedError, and the others are right.
REFUSED = {
    "the result's shape depends on numbers": """
        __getitem__ argwhere bincount combinations masked_select nn.functional.one_hot nonzero
        repeat_interleave unique unique_consecutive
        """.split(),
    "PyTorch reads a tensor's numbers on the host": """
        cov istft nn.functional.ctc_loss tensor_split
        """.split(),
    "they change a tensor's size in place": """
        resize_ resize_as_
        """.split(),
    "they need eigenvalues or singular values": """
        linalg.cond linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh linalg.lstsq
        linalg.lstsq.grad_oriented linalg.matrix_norm linalg.matrix_rank linalg.matrix_rank.hermitian
        linalg.matrix_sqrth linalg.polar
        linalg.norm linalg.norm.subgradients_at_zero linalg.pinv linalg.pinv.hermitian linalg.pinv.singular
        linalg.svd linalg.svdvals norm.nuc pca_lowrank pinverse svd svd_lowrank
        """.split(),
    "they use LAPACK's packed reflections or LDL factors": """
        geqrf linalg.householder_product linalg.ldl_factor linalg.ldl_factor_ex linalg.ldl_solve ormqr
        """.split(),
    "they are special functions without a rule": """
        igamma igammac special.airy_ai special.bessel_j0 special.bessel_j1 special.bessel_y0
        special.bessel_y1 special.chebyshev_polynomial_t special.chebyshev_polynomial_u
        special.chebyshev_polynomial_v special.chebyshev_polynomial_w special.hermite_polynomial_h
        special.hermite_polynomial_he special.laguerre_polynomial_l special.legendre_polynomial_p
        special.modified_bessel_k0 special.modified_bessel_k1 special.scaled_modified_bessel_k0
        special.scaled_modified_bessel_k1 special.shifted_chebyshev_polynomial_t
        special.shifted_chebyshev_polynomial_u special.shifted_chebyshev_polynomial_v
        special.shifted_chebyshev_polynomial_w special.spherical_bessel_j0 special.zeta
        """.split(),
    "they work on the bits of a float": """
        frexp hash_tensor nextafter
        """.split(),
    "they have no rule": """
        _segment_reduce.lengths _segment_reduce.offsets _upsample_bilinear2d_aa gcd grid_sampler_3d
        histogram histogramdd lcm nn.functional.fractional_max_pool2d nn.functional.fractional_max_pool3d
        nn.functional.grid_sample nn.functional.linear_cross_entropy.chunked
        nn.functional.linear_cross_entropy.chunked_none nn.functional.silu.complex
        nn.functional.interpolate.inter-area
        """.split(),
}

# Of those, newer versions of PyTorch compute these in a way that works.
REFUSED_BY_VERSION = ["combinations"]

REFUSED_FOR_COMPLEX = """
    cholesky cholesky_inverse cholesky_solve linalg.cholesky linalg.cholesky_ex linalg.det linalg.lu
    linalg.lu_factor linalg.lu_factor_ex linalg.lu_solve linalg.qr linalg.slogdet logcumsumexp logdet lu
    lu_solve lu_unpack qr
    """.split()

# Their results are random or uninitialised.
UNFIXED_NUMBERS = """
    bernoulli cauchy empty_like exponential geometric log_normal multinomial new_empty new_empty_strided
    nn.functional.alpha_dropout nn.functional.dropout nn.functional.dropout2d nn.functional.dropout3d
    nn.functional.feature_alpha_dropout.with_train nn.functional.multi_head_attention_forward normal
    normal.in_place normal.number_mean rand_like randint_like randn_like uniform
    """.split()

# They take no tensor, return none, or work on sparse or 8-bit ones.
NO_DENSE_TENSORS = """
    allclose arange broadcast_shapes empty empty_permuted empty_strided equal eye full item linspace
    logspace ones randint randn scalar_tensor signal.windows.bartlett signal.windows.blackman
    signal.windows.cosine signal.windows.exponential signal.windows.gaussian signal.windows.general_cosine
    signal.windows.general_hamming signal.windows.hamming signal.windows.hann signal.windows.kaiser
    signal.windows.nuttall sparse.mm.reduce sparse.sampled_addmm to_sparse torch._scaled_mm
    torch._scaled_mm_v2 tril_indices triu_indices zeros
    """.split()
