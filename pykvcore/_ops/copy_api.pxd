# The native entry points of the copy family.

from libc.stdint cimport int64_t
from libcpp cimport bool as cbool

from pykvcore._core.kvcore cimport Cache, Launch, View, raise_error


cdef extern from "copy/api.h" namespace "kv" nogil:
    cdef enum class Method(int):
        kAuto, kKernel, kDma

    cdef cppclass CopyOptions:
        Method method
        int max_sms

    cdef cppclass StepFunction "kv::cuda::StepFunction":
        pass

    cdef cppclass CopyJob:
        void begin(const char* op, cbool by_token, const CopyOptions& options)
        int add_ids(const View& ids, const Cache& cache, const char* name) except +raise_error
        void limit_tokens(int64_t count)
        void limit_tokens(const View& counts, const Cache& cache) except +raise_error
        void add_caches(
            const Cache& src, const Cache& dst, int src_ids, int dst_ids, int64_t src_head, int64_t dst_head,
            int64_t num_heads,
        ) except +raise_error
        int64_t written_bytes()
        cbool has_gpu_lists()
        void snapshot_gpu_lists(Launch& launch, Launch& runner) except +raise_error
        void set_link_stream(void* stream)
        cbool check(Launch& launch) except +raise_error
        void run(Launch& launch, int64_t first_layer, int64_t num_layers) except +raise_error
        StepFunction in_steps(Launch& launch, int64_t least_layers, cbool fits_route) except +raise_error

    void write_tokens(
        Launch&, const Cache& cache, int64_t layer, const View& key, const View& value, const View& ids
    ) except +raise_error
    void write_joined_tokens(
        Launch&, const Cache& cache, int64_t layer, const View* keys, int num_keys, const View& value,
        const View& ids,
    ) except +raise_error
    void read_tokens(
        Launch&, const Cache& cache, int64_t layer, const View& key, const View& value, const View& ids
    ) except +raise_error
