# The native types that every module shares. This is the one module that holds the static library;
# the others link to it.

cimport cython
from libc.stdint cimport int64_t
from libcpp cimport bool as cbool
from libcpp.string cimport string
from libcpp.vector cimport vector


# Declare a native function `except +raise_error` to have its C++ exceptions raised as Python's.
cdef int raise_error() except -1


cdef extern from "core/dtype.h" namespace "kv" nogil:
    ctypedef enum DType:
        kFloat32, kFloat16, kBFloat16, kE4M3, kE5M2, kInt8, kInt32, kInt64, kFloat64, kUInt32, kUInt64,
        kE8M0, kE2M1, kJoined, kFirstOpaque

    const int kHost
    const int64_t kMaxIndex
    cbool is_convertible(DType type)
    cbool is_8bit(DType type)
    cbool is_scalable(DType type)
    cbool is_float(DType type)


cdef extern from "core/view.h" namespace "kv" nogil:
    enum:
        kMaxDims

    cdef cppclass View:
        char* data
        int device
        DType dtype
        int itemsize
        int ndim
        int64_t shape[kMaxDims]
        int64_t strides[kMaxDims]
        int64_t size()
        int64_t lowest_offset()
        int64_t end_offset()
        void make_contiguous()
        cbool is_contiguous()


cdef extern from "core/explanation.h" namespace "kv" nogil:
    cdef cppclass ExplanationLine "kv::Explanation::Line":
        int kind
        string name, detail

    cdef cppclass Explanation:
        vector[ExplanationLine] lines
        size_t scratch_bytes


cdef extern from "core/launch.h" namespace "kv" nogil:
    cdef cppclass Launch:
        const char* op
        int device
        void* stream
        Explanation* explanation


cdef extern from "core/format.h" namespace "kv" nogil:
    ctypedef enum ScaleKind:
        kNoScales, kUniformScale, kStaticScales, kLiveScales, kTokenScales

    cdef cppclass ScaleRule:
        float min_scale
        cbool power_of_two
        cbool is_default()

    const float kSmallestScale, kLargestMinScale

    cdef cppclass Format:
        DType dtype
        int itemsize
        ScaleKind scale_kind
        float scale
        DType scale_dtype
        cbool has_groups
        ScaleRule rule


cdef extern from "core/cache.h" namespace "kv" nogil:
    ctypedef enum AxisName:
        kLayer, kBlock, kToken, kHead, kDim

    enum:
        kMaxMembers

    cdef struct Step:
        int64_t bytes
        int64_t entries

    cdef cppclass Axis:
        int64_t size
        Step step
        int64_t split
        Step outer_step
        int64_t first, pace
        Step offset(int64_t index)

    cdef cppclass Storage:
        vector[char*] arrays
        int64_t lowest_offset
        int64_t end_offset
        int64_t address_bits
        int device
        cbool always_pinned
        vector[float] constants

    cdef cppclass Part:
        const Storage* storage
        Step origin
        Axis axes[5]

    cdef cppclass Cache:
        int num_parts
        Part parts[2]
        Format format
        int device
        Part scales[2]
        vector[Part] scales_of_scales
        int spare_bytes
        vector[Cache] joined
        int64_t size(AxisName axis)
        int64_t width(int part)
        int num_members(int part)
        const Cache& member(int part, int index)
        void join(const Cache& other) except +raise_error
        int64_t token_bytes()
        void select(AxisName axis, int64_t start, int64_t pace, int64_t count)
        float static_scale(int part, int64_t layer, int64_t head)

    Axis make_axis(int64_t outer_size, Step outer_step, int64_t inner_size, Step inner_step)


@cython.final
cdef class Recorder:
    cdef Explanation explanation
    cdef object stream


# Ends a launch on a GPU. `owner`, unless it is None, is held until the stream has passed the work.
cdef int finish_launch(Launch& launch, object owner) except -1

# Drops what finished GPU work was holding. It does not wait.
cpdef int release_finished() except -1
