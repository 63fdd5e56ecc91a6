# Part of cache.pyx: fills a KVCache from arrays, from pages of records, or from caches that are joined.

cdef int _describe(
    KVCache cache, object arrays, object layout, object dtype, object scales, object live_scales,
    object min_scale, object power_of_two, dict sizes, const char* op, bint always_pinned=False,
) except -1:
    cdef Store store, keys, values
    cdef KVCache given
    cdef Cache fresh
    cache.native, cache.scales, cache.live = fresh, None, None
    if not isinstance(live_scales, (bool, np.bool_)):
        raise TypeError(f"{op}: live_scales must be True or False; got {live_scales!r}")
    sizes = checked_sizes(sizes, op)
    layouts = _layout.parse_all(layout, op)
    if dtype is not None and cache_dtype(dtype, op) == kE2M1:
        sizes = _layout.in_bytes(layouts, sizes, op)
    if len(layouts) == 1:
        keys = values = import_arrays(arrays, dtype, op)
        fitted = _layout.fit_one(layouts[0], keys.axes, sizes, op)
    else:
        if not isinstance(arrays, (list, tuple)) or len(arrays) != 2:
            raise ValueError(
                f"{op}: with a pair of layouts, arrays must be [keys, values]; got {type(arrays).__name__}"
            )
        keys, values = import_arrays(arrays[0], dtype, op), import_arrays(arrays[1], dtype, op)
        if keys.first.dtype != values.first.dtype or keys.first.device != values.first.device:
            raise ValueError(
                f"{op}: keys and values must share dtype and device; got {describe_array(&keys.first)} and "
                f"{describe_array(&values.first)}"
            )
        fitted = _layout.fit_pair(layouts, [keys.axes, values.axes], sizes, op)

    cache.native.num_parts, cache.native.device = len(fitted), keys.first.device
    cache.native.format.dtype, cache.native.format.itemsize = keys.first.dtype, keys.first.itemsize
    for part, each in enumerate(fitted):
        fill_part(&cache.native.parts[part], values if part else keys, each, op)
    check_limits(cache.num_blocks, cache.block_size, op)
    cache.layout, cache.arrays = layout, arrays
    cache.order = ("kv",) * (len(layouts) - 1) + _layout.memory_order(fitted[0].factors)
    cache.library, cache.read_only = keys.library, keys.read_only or values.read_only
    cache.borrowed = keys.borrowed and values.borrowed and keys.library == values.library

    keys.storage.always_pinned = values.storage.always_pinned = always_pinned
    stores, scale_memory = [keys, values], None
    check_scalable(cache.native.format.dtype, scales, op)
    if live_scales:
        cache.scales, scale_stores = set_live_scales(&cache.native, scales, op)
        cache.live = live_arrays(scales)
        for store in scale_stores:
            cache.borrowed &= store.borrowed and store.library == cache.library
        stores += scale_stores
    elif isinstance(scales, KVCache):
        given = as_cache(scales, op, "scales")
        set_token_scales(&cache.native, &given.native, op)
        cache.borrowed &= given.borrowed and given.library == cache.library
        cache.scales, cache.read_only, scale_memory = given, cache.read_only or given.read_only, given.memory
    elif scales is not None:
        cache.scales, scale_stores = set_static_scales(&cache.native, scales, op)
        stores += scale_stores
    set_scale_rule(&cache.native, min_scale, power_of_two, op)

    if cache.native.device != kHost:
        make_resident(stores, cache.native.device, op)
    cache.memory = (stores, scale_memory)
    cache.movable = movable_stores(cache.memory)
    return 0


cdef KVCache _describe_pages(
    object cls, object pages, str outer, object name, object block_size, const char* op, bint always_pinned
):
    """`outer` names the axes that pick a page."""
    record = record_named(name, op)
    cdef int64_t tokens = integer(block_size, op, "block_size", 1, kMaxIndex)
    cdef Store store = import_pages(pages, len(outer.split()), name, tokens, op)
    store.storage.always_pinned = always_pinned
    if store.first.device != kHost:
        make_resident([store], store.first.device, op)

    caches = []
    cdef KVCache cache
    for field in record.scales, record.numbers, record.tail:
        if field is None:
            continue
        is_scaled = field is record.numbers
        kind = cls if is_scaled and record.tail is None else KVCache
        cache = kind.__new__(kind)
        scales, min_scale = (caches.pop(), record.min_scale) if is_scaled else (None, None)
        _describe(
            cache, field_arrays(pages, store, field, tokens), f"{outer} token dim", None, scales, False,
            min_scale, is_scaled, {}, op,
        )
        # Through the one storage of the pages, a copy sees that the fields adjoin.
        cache.native.parts[0].storage = &store.storage
        cache.native.parts[0].origin.bytes += field_start(field, tokens)
        cache.native.spare_bytes = record.spare_bytes if is_scaled else 0
        cache.library, cache.borrowed, cache.read_only = store.library, store.borrowed, store.read_only
        cache.memory = ([store], None)
        cache.movable = movable_stores(cache.memory)
        caches.append(cache)
    cache = _join(cls, caches) if len(caches) > 1 else caches[0]
    cache.record, cache._pages = name, pages
    return cache


cdef KVCache _join(object cls, object caches):
    if not isinstance(caches, (list, tuple)):
        raise TypeError(f"join: caches must be a list of KVCache; got {type(caches).__name__}")
    given = [as_cache(each, "join", "each of caches") for each in caches]
    members = [member for each in given for member in each._members or [each]]
    if not 1 <= len(members) <= kMaxMembers:
        raise ValueError(f"join: caches must have from 1 to {<int>kMaxMembers} parts; got {len(members)}")
    cdef KVCache member, first = members[0], cache = cls.__new__(cls)
    cache.library, cache.borrowed, cache.order = first.library, True, first.order
    for member in members:
        if member.value_dim is not None:
            raise ValueError(f"join: caches must have no values; got one with value_dim={member.value_dim}")
        for name in "num_layers", "num_blocks", "block_size", "num_heads":
            if getattr(member, name) != getattr(first, name):
                raise ValueError(
                    f"join: caches must have one {name}; "
                    f"got {getattr(first, name)} and {getattr(member, name)}"
                )
        if member.native.device != first.native.device:
            raise ValueError(f"join: caches must be on one device; got {first.device} and {member.device}")
        cache.native.join(member.native)
        cache.borrowed &= member.borrowed and member.library == first.library
        cache.read_only = cache.read_only or member.read_only
    cache._members = tuple(members)
    cache.layout, cache.arrays, cache.scales = map(cache._of_members, ("layout", "arrays", "scales"))
    cache.memory = tuple([(<KVCache>each).memory for each in members])
    cache.movable = movable_stores(cache.memory)
    return cache
