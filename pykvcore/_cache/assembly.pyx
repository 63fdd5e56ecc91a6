"""Fills a new cache: from arrays and a layout, from caches to join, or from pages of MLA records."""

import numpy as np
from libc.stdint cimport int64_t

from pykvcore._cache.pages cimport field_arrays, field_start, import_pages
from pykvcore._cache.scales cimport (
    live_arrays, set_live_scales, set_scale_rule, set_static_scales, set_token_scales,
)
from pykvcore._cache.state cimport as_state
from pykvcore._cache.storage cimport Store, check_limits, check_scalable, describe_numbers, make_resident
from pykvcore._cache.touched cimport movable_stores
from pykvcore._core.arrays cimport Array
from pykvcore._core.dtypes cimport integer
from pykvcore._core.kvcore cimport Cache, kHost, kMaxIndex, kMaxMembers

from pykvcore._cache.records import record_named
from pykvcore._core.arrays import empty


cdef enum:
    PAGE_ALIGNMENT_BYTES = 16


cdef int describe(
    CacheState cache, object arrays, object layout, object dtype, object scales, object live_scales,
    object min_scale, object power_of_two, dict sizes, const char* op, bint always_pinned=False,
) except -1:
    cdef Store store, keys, values
    cdef CacheState given
    cdef Cache fresh
    cache.native, cache.scales, cache.live = fresh, None, None
    if not isinstance(live_scales, (bool, np.bool_)):
        raise TypeError(f"{op}: live_scales must be True or False; got {live_scales!r}")
    keys, values, cache.order = describe_numbers(&cache.native, arrays, layout, dtype, sizes, op)
    cache.layout, cache.arrays = layout, arrays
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
    elif isinstance(scales, CacheState):
        given = as_state(scales, op, "scales")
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


cdef CacheState join(object cls, object caches):
    if not isinstance(caches, (list, tuple)):
        raise TypeError(f"join: caches must be a list of KVCache; got {type(caches).__name__}")
    given = [as_state(each, "join", "each of caches") for each in caches]
    members = [member for each in given for member in each._members or [each]]
    if not 1 <= len(members) <= kMaxMembers:
        raise ValueError(f"join: caches must have from 1 to {<int>kMaxMembers} parts; got {len(members)}")
    cdef CacheState member, first = members[0], cache = cls.__new__(cls)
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
    cache.memory = tuple([(<CacheState>each).memory for each in members])
    cache.movable = movable_stores(cache.memory)
    return cache


cdef CacheState allocate_pages(object plain, str record, object device, dict sizes, const char* op):
    check_limits(sizes["num_blocks"], sizes["block_size"], op)
    page_bytes = sizes["block_size"] * record_named(record, op).token_bytes
    padded = page_bytes + -page_bytes % PAGE_ALIGNMENT_BYTES
    cdef Array pages = empty((sizes["num_blocks"], sizes["num_layers"], padded), "uint8", device=device)
    pages.view.shape[2] = page_bytes
    always_pinned = device == "pinned"
    return describe_pages(plain, plain, pages, "block layer", record, sizes["block_size"], op, always_pinned)


cdef CacheState describe_pages(
    object cls, object plain, object pages, str outer, object name, object block_size, const char* op,
    bint always_pinned,
):
    record = record_named(name, op)
    cdef int64_t tokens = integer(block_size, op, "block_size", 1, kMaxIndex)
    cdef Store store = import_pages(pages, len(outer.split()), name, tokens, op)
    store.storage.always_pinned = always_pinned
    if store.first.device != kHost:
        make_resident([store], store.first.device, op)

    caches = []
    cdef CacheState cache
    for field in record.scales, record.numbers, record.tail:
        if field is None:
            continue
        is_scaled = field is record.numbers
        kind = cls if is_scaled and record.tail is None else plain
        cache = kind.__new__(kind)
        scales, min_scale = (caches.pop(), record.min_scale) if is_scaled else (None, None)
        describe(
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
    cache = join(cls, caches) if len(caches) > 1 else caches[0]
    cache.record, cache._pages = name, pages
    return cache
