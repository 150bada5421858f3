"""What torch's schemas and tags do not say about an operation. A new op is one word here.

Ops are listed by their one spelling, which `info.py` defines. `*` stands for any text.
"""

# Other names for the same op.
SYNONYMS = {
    "absolute": "abs", "clip": "clamp", "concat": "cat", "concatenate": "cat", "divide": "div",
    "floordiv": "floor_divide", "mod": "remainder", "multiply": "mul", "negative": "neg",
    "subtract": "sub", "true_divide": "div", "truediv": "div",
}  # fmt: skip

# An op has the first role that lists it, and otherwise `compute`. `OpInfo` explains each role.
ROLES = {
    "allocate": """
        empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize resize_as
    """,
    "factory": """
        *_like new new_* zeros ones full eye arange linspace logspace scalar_tensor
        rand randn randint randperm
    """,
    "import": "lift_fresh lift_fresh_copy set",
    "read": "local_scalar_dense item",
    "view": """
        view view_as unsafe_view view_as_real view_as_complex alias as_strided detach data t mt
        transpose swapaxes swapdims movedim permute squeeze unsqueeze expand expand_as broadcast_to
        unflatten slice select narrow diagonal unfold split split_with_sizes chunk unbind
    """,
    "manage": """
        requires_grad retain_grad register_hook share_memory record_stream wait_tensor
        wrap_tensor_autograd resize_storage_bytes backward grad
    """,
    "copy": """
        clone contiguous reshape reshape_as flatten to to_copy type type_as float double half
        bfloat16 cpu cuda pin_memory tensor as_tensor asarray deepcopy
    """,
    "move": """
        cat stack getitem setitem index index_select gather repeat flip roll where triu tril
        masked_fill masked_select constant_pad_nd index_put index_put_impl scatter embedding
    """,
}

# In place, these have the role `fill`: they overwrite their first argument without reading it.
FILLS = """
    copy fill zero constant zeros ones eye orthogonal uniform normal trunc_normal bernoulli random
    exponential geometric cauchy log_normal kaiming_* xavier_*
"""

# An op may have any number of these. `OpInfo` explains each trait.
TRAITS = {
    "samples": """
        rand randn randint randperm rand_like randn_like randint_like random uniform normal
        trunc_normal kaiming_* xavier_* bernoulli multinomial exponential geometric cauchy
        log_normal poisson binomial standard_gamma sample_dirichlet gumbel_softmax
    """,
    "drops": "*dropout* rrelu rrelu_with_noise*",
    "rounds": """
        floor ceil round trunc fix frac sign sgn floor_divide remainder fmod
        fake_quantize_* quantize_per_*
    """,
    "compares": """
        eq ne lt le gt ge heaviside threshold hardshrink copysign nextafter frexp
        histc histogram histogramdd bincount unique unique2 unique_consecutive unique_dim mode
    """,
    "selects": """
        max min amax amin aminmax maximum minimum fmax fmin cummax cummin topk sort msort kthvalue
        median nanmedian quantile nanquantile clamp clamp_min clamp_max hardtanh relu6 *max_pool*
    """,
    "kinked": """
        relu leaky_relu prelu prelu_kernel rrelu_with_noise elu selu abs hardswish hardsigmoid
        softshrink grid_sampler_2d grid_sampler_3d
    """,
    "sums": "sum nansum",
    "averages": "mean nanmean avg_pool?d adaptive_avg_pool?d",
    "linear": """
        sum nansum mean nanmean avg_pool?d adaptive_avg_pool?d add sub neg dropout embedding getitem
    """,
    "multiplies": "mm bmm addmm baddbmm addbmm matmul linear bilinear mv addmv dot",
    "contracts": "einsum tensordot *attention*",
    # Pointwise ops, sums and products are symmetric too, and need not be listed.
    "symmetric": """
        mean var std norm linalg_vector_norm logsumexp prod softmax log_softmax safe_softmax
        layer_norm rms_norm normalize mse_loss gelu silu rsub softmax_backward_data
        log_softmax_backward_data view unsafe_view t transpose permute expand squeeze unsqueeze
        detach to_copy clone
    """,
    "convolves": "conv?d conv_* convolution* cudnn_conv* cudnn_rnn* lstm* gru* rnn*",
    "cancels": """
        add sub rsub sum nansum cumsum mean nanmean var std var_mean std_mean diff dot log cdist
        *loss* kl_div *layer_norm* *batch_norm* *group_norm* *instance_norm*
    """,
    "exponentiates": """
        exp exp2 expm1 special_expit sin cos tan polar *softmax* *cross_entropy* *attention*
        *logsumexp* *sigmoid* *tanh*
    """,
    "logarithmic": "log log1p log2 log10 log_softmax logsumexp xlogy",
    "is_loss": "*loss* *cross_entropy* kl_div",
    "takes_masks": "*softmax* *attention* *logsumexp* *cross_entropy* *transformer*",
    "solves": "*solve* inverse *_inv *_inv_ex *pinv* *tensorinv *lstsq *det *cholesky*",
    "free_signs": "svd *_svd eig *_eig eigh *_eigh qr *_qr",
    "side_results": """
        *batch_norm* *layer_norm* *group_norm* *attention* var_mean std_mean *lstsq *ctc_loss*
        log_sigmoid
    """,
    "has_workspace": "*rnn* cudnn*",
}
