from pykvcore._core.kvcore cimport Cache


# Each of these two gives a cache, whose numbers are described, a scale for each layer, part and head. They
# return the value of `KVCache.scales`, and the stores that the scales need.
cdef tuple set_static_scales(Cache* cache, object scales, const char* op)
cdef tuple set_live_scales(Cache* cache, object scales, const char* op)

# Live scales that set_live_scales() has accepted, as `Array`s with all of their axes.
cdef object live_arrays(object scales)

# Those arrays for a range of layers and one of heads. An axis that is broadcast stays so.
cdef object select_live(object arrays, object layers, object heads)

# What those arrays hold now, as a NumPy array [layer, kv, head]. It waits for a GPU.
cdef object read_live(object arrays)

# Gives a cache, whose numbers are described, those of another as its token scales.
cdef int set_token_scales(Cache* cache, const Cache* scales, const char* op) except -1

# Sets how a cache, whose scales are described, computes them. None is the default.
cdef int set_scale_rule(Cache* cache, object min_scale, object power_of_two, const char* op) except -1
