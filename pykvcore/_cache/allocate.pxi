# Part of cache.pyx: the new caches of `empty` and `empty_like`. allocation.py works out their shapes.

cdef enum:
    PAGE_ALIGNMENT_BYTES = 16


cdef object _request(
    object dtype, object scales, object live_scales, object scale_group, object scale_dtype, object min_scale,
    object power_of_two, const char* op,
):
    is_nvfp4 = isinstance(dtype, str) and dtype == "nvfp4"
    name = dtype_name(kE2M1 if is_nvfp4 else cache_dtype(dtype, op))
    group = None if scale_group is None else integer(scale_group, op, "scale_group", 1, kMaxIndex)
    scale_name = None if scale_dtype is None else dtype_name(parse_dtype(scale_dtype, op))
    request = Request(name, scales, live_scales, (group, group), scale_name, min_scale, power_of_two)
    if is_nvfp4:
        request.spell_out_nvfp4(op)
    return request


cdef KVCache _allocate(object layout, object request, object device, dict sizes, const char* op):
    check_limits(sizes.get("num_blocks", 1), sizes.get("block_size", 1), op)
    check_scalable(cache_dtype(request.dtype, op), request.scales, op)
    return allocate(KVCache._build, layout, request, device, sizes, op)


cdef KVCache _allocate_like(
    KVCache model, object layout, object dtype, object device, tuple options, dict sizes, const char* op
):
    """`options` are those of `_request`."""
    merged = model._sizes() | sizes
    if "value_dim" not in sizes and model.value_dim == model.head_dim:
        merged["value_dim"] = merged["head_dim"]
    scales, live_scales, group, scale_dtype, min_scale, power_of_two = options
    dtype = model.dtype if dtype is None else dtype
    request = _request(dtype, scales, live_scales, group, scale_dtype, min_scale, power_of_two, op)
    keeps_scales = scales is None and request.dtype == model.dtype
    if keeps_scales and request.scales is not None:  # NVFP4, which keeps only the scales of scales
        keeps_scales = isinstance(model.scales, KVCache)
    if keeps_scales and model.live is not None:
        if parse_device(device, op)[0] != model.native.device:
            raise ValueError(
                f"{op}: live scales stay on {device_name(model.native.device)}, so a cache on "
                f"another device needs scales; got device={device!r} and scales=None"
            )
        request.scales, request.live_scales = model.live, True
    elif keeps_scales:
        request.keep_scales_of(model)
    if not model._members and (request.has_token_scales or isinstance(scales, KVCache)):
        request.min_scale = model.min_scale if min_scale is None else min_scale
        request.power_of_two = model.power_of_two if power_of_two is None else power_of_two
    if layout is None:
        order = model.order
        if request.dtype == "e2m1":
            order = [*[name for name in order if name != "dim"], "dim"]
        layout = _layout.block_major(order, merged)
    cdef KVCache cache = _allocate(layout, request, device, merged, op)
    if keeps_scales and model.live is not None:
        cache.scales = model.scales
    return cache


cdef bint _keeps_heads(KVCache cache, dict sizes) except -1:
    names = "num_heads", "head_dim", "value_dim"
    return all([sizes.get(name) in (None, getattr(cache, name)) for name in names])


cdef KVCache _allocate_pages(str record, object device, dict sizes, const char* op):
    check_limits(sizes["num_blocks"], sizes["block_size"], op)
    page_bytes = sizes["block_size"] * record_named(record, op).token_bytes
    padded = page_bytes + -page_bytes % PAGE_ALIGNMENT_BYTES
    cdef Array pages = empty((sizes["num_blocks"], sizes["num_layers"], padded), "uint8", device=device)
    pages.view.shape[2] = page_bytes
    return _describe_pages(KVCache, pages, "block layer", record, sizes["block_size"], op, device == "pinned")
