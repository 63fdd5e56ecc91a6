"""NumPy arrays placed on "cpu", "pinned" or "cuda", with guard bytes around them and in their gaps."""

import collections
import ctypes
import functools

import numpy as np

from conformance.oracle import numbers

from . import dlpack, gpu

GUARD_BYTES = 512
GUARD_VALUE = 0xA5
_POOLED_BYTES = 1 << 22

# Set for compute-sanitizer, which sees a stray read only if it leaves the allocation.
exact_allocations = False

_dropped = collections.deque()
_pool = collections.defaultdict(list)


def _ordinal(device):
    return int(device.partition(":")[2] or 0)


def _host_bytes(address, size_bytes):
    return np.frombuffer((ctypes.c_uint8 * size_bytes).from_address(address), np.uint8)


def _extent(shape, strides, itemsize):
    """How many bytes an array reaches before its first element, and how many it spans."""
    if 0 in shape:
        return 0, 0
    reach = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return -sum(r for r in reach if r < 0), sum(map(abs, reach)) + itemsize


class Allocation:
    """Uninitialised bytes at a multiple of 256. Freeing waits for the GPU, so it is left to `recycle`."""

    def __init__(self, size_bytes, device):
        self.device, self.size_bytes, self.on_gpu = device, size_bytes, device.startswith("cuda")
        if device == "cpu":
            self._owner = np.empty(size_bytes + 256, np.uint8)
            self.address = -(-self._owner.ctypes.data // 256) * 256
            return
        pooled = size_bytes <= _POOLED_BYTES and not exact_allocations
        capacity = 1 << max(size_bytes, 4095).bit_length() if pooled else max(size_bytes, 1)
        try:
            self.address = _pool[device, capacity].pop()
        except IndexError:
            if self.on_gpu:
                self.address = int(gpu.call("cuMemAlloc", capacity, device=_ordinal(device)))
            else:
                self.address = gpu.allocate_pinned(capacity)
        self._drop = functools.partial(_dropped.append, (device, capacity, self.address, pooled))

    def __del__(self):
        if hasattr(self, "_drop"):
            self._drop()

    def store(self, data, offset=0):
        if self.on_gpu and data.size:
            gpu.upload(self.address + offset, data, _ordinal(self.device))
        elif data.size:
            _host_bytes(self.address + offset, data.nbytes)[:] = data.reshape(-1).view(np.uint8)

    def load(self, offset=0, size_bytes=None):
        data = np.empty(self.size_bytes - offset if size_bytes is None else size_bytes, np.uint8)
        if self.on_gpu and data.size:
            gpu.download(data, self.address + offset, _ordinal(self.device))
        elif data.size:
            data[:] = _host_bytes(self.address + offset, data.size)
        return data


def recycle():
    """Waits for the GPU, then pools or frees dropped allocations. Runs after each test."""
    dropped = [_dropped.popleft() for _ in range(len(_dropped))]
    if dropped:
        gpu.synchronize()
    for device, capacity, address, pooled in dropped:
        if pooled:
            _pool[device, capacity].append(address)
        else:
            gpu.call("cuMemFreeHost" if device == "pinned" else "cuMemFree", address, device=_ordinal(device))


class Exported:
    """A strided window on an allocation, offered through DLPack alone. Strides count bytes."""

    def __init__(self, allocation, offset, shape, strides, dtype, *, readonly=False, legacy=False):
        self.allocation, self.offset, self.shape, self.strides = allocation, offset, shape, strides
        self.dtype, self.readonly, self.legacy = dtype, readonly, legacy
        self.device, self.address = allocation.device, allocation.address + offset

    def __repr__(self):
        return f"<{self.dtype}{list(self.shape)} with strides {self.strides} on {self.device}>"

    def __dlpack_device__(self):
        # Like torch, pinned memory is reported as plain host memory: the library has to recognise it.
        return (dlpack.CUDA, _ordinal(self.device)) if self.allocation.on_gpu else (dlpack.CPU, 0)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        code, bits = dlpack.TYPE_CODES[self.dtype]
        device_type, device_id = self.__dlpack_device__()
        return dlpack.export(
            dlpack.Carrier(self.allocation),
            data=self.address,
            device_type=device_type,
            device_id=device_id,
            code=code,
            bits=bits,
            shape=self.shape,
            strides=[stride // (bits // 8) for stride in self.strides],
            version=None if self.legacy or max_version is None or max_version[0] < 1 else (1, 1),
            flags=dlpack.READ_ONLY if self.readonly else 0,
        )


class Placed(Exported):
    """What `place` returns. Indexing and `view` give views of the same memory, as in NumPy."""

    def __init__(self, allocation, outside, offset, shape, strides, dtype, **options):
        super().__init__(allocation, offset, shape, strides, dtype, **options)
        self._outside = outside

    def _over(self, image):
        return np.ndarray(self.shape, numbers.storage(self.dtype), image, self.offset, self.strides)

    def view(self, function, dtype=None):
        """The view that `function` takes of a NumPy array, such as `lambda x: x.transpose(1, 0)`."""
        image = np.empty(self.allocation.size_bytes, np.uint8)
        view = function(self._over(image))
        offset = view.ctypes.data - image.ctypes.data if view.size else self.offset
        assert 0 <= offset <= image.size, "the function made a copy"
        dtype = dtype or (self.dtype if view.dtype == numbers.storage(self.dtype) else view.dtype.name)
        options = dict(readonly=self.readonly, legacy=self.legacy)
        return Placed(self.allocation, self._outside, offset, view.shape, view.strides, dtype, **options)

    def __getitem__(self, index):
        return self.view(lambda array: array[index])

    def peek(self):
        """The present content, without waiting for any stream. Fails if a guard byte has changed."""
        __tracebackhide__ = True
        image = self.allocation.load()
        damaged = np.flatnonzero(self._outside & (image != GUARD_VALUE))
        assert not damaged.size, (
            f"{damaged.size} guard bytes changed, at offsets "
            f"{damaged[0] - self.offset}..{damaged[-1] - self.offset} from {self!r}"
        )
        return self._over(image).copy()

    def read(self):
        """Waits for the GPU, then `peek`."""
        __tracebackhide__ = True
        if gpu.in_use():
            gpu.synchronize()
        return self.peek()

    def write(self, values):
        """Overwrites the content now, without waiting for any stream."""
        image = self.allocation.load()
        self._over(image)[...] = values
        self.allocation.store(image)


def dtype_of(array):
    """The name of the dtype of a NumPy array, a `Placed` or any DLPack exporter."""
    if isinstance(array, np.ndarray):
        return array.dtype.name
    capsule = array.__dlpack__(max_version=(1, 1))
    tensor = dlpack.tensor_in(capsule)
    return dlpack.TYPE_NAMES[tensor.code, tensor.bits]


def place(array, device="cpu", dtype=None, *, misalign=0, readonly=False, legacy=False):
    """A copy of `array` with the same strides, `misalign` elements past a multiple of 256 bytes.

    `dtype` names what the bits mean where NumPy lacks the type. `legacy` exports unversioned capsules.
    """
    array = np.asarray(array)
    dtype = dtype or array.dtype.name
    array = array.view(numbers.storage(dtype))
    before, span = _extent(array.shape, array.strides, array.itemsize)
    guard = 0 if exact_allocations else GUARD_BYTES
    offset = guard + -(-before // 256) * 256 + misalign * array.itemsize
    image = np.full(offset - before + span + guard, GUARD_VALUE, np.uint8)
    outside = np.ones(image.size, bool)
    if array.size:
        np.ndarray(array.shape, array.dtype, image, offset, array.strides)[...] = array
        np.ndarray((*array.shape, array.itemsize), bool, outside, offset, (*array.strides, 1))[...] = False
    allocation = Allocation(image.size, device)
    allocation.store(image)
    options = dict(readonly=readonly, legacy=legacy)
    return Placed(allocation, outside, offset, array.shape, array.strides, dtype, **options)


def read(array):
    """A NumPy copy of any array (a `Placed`, a result of the library, a tensor) once the GPU is idle."""
    __tracebackhide__ = True
    if isinstance(array, Placed):
        return array.read()
    if gpu.in_use():
        gpu.synchronize()
    if isinstance(array, np.ndarray):
        return array.view(numbers.storage(array.dtype.name)).copy()
    capsule = array.__dlpack__(max_version=(1, 1))
    tensor = dlpack.tensor_in(capsule)
    held = numbers.storage(dlpack.TYPE_NAMES[tensor.code, tensor.bits])
    shape = tuple(tensor.shape[i] for i in range(tensor.ndim))
    if 0 in shape:
        return np.empty(shape, held)
    strides = np.empty(shape, held).strides
    if tensor.strides:
        strides = tuple(tensor.strides[i] * held.itemsize for i in range(tensor.ndim))
    before, span = _extent(shape, strides, held.itemsize)
    start = tensor.data + tensor.byte_offset - before
    if tensor.device_type == dlpack.CUDA:
        gpu.synchronize()
        image = np.empty(span, np.uint8)
        gpu.download(image, start, tensor.device_id)
    else:
        image = _host_bytes(start, span)
    return np.ndarray(shape, held, image, before, strides).copy()
