"""A few real CUDA calls through the driver alone, so that the machine needs no toolkit and no framework."""

import ctypes

# `spin` keeps the card busy for some nanoseconds. `fail` is what a failed assert() compiles to.
PTX = """
.version 7.0
.target sm_52
.address_size 64
.extern .func __assertfail(.param .b64 a, .param .b64 b, .param .b32 c, .param .b64 d, .param .b64 e);
.global .align 1 .b8 text[2] = {48, 0};

.visible .entry spin(.param .u64 nanoseconds) {
  .reg .b64 %now, %end;
  .reg .pred %early;
  ld.param.u64 %end, [nanoseconds];
  mov.u64 %now, %globaltimer;
  add.u64 %end, %end, %now;
AGAIN:
  mov.u64 %now, %globaltimer;
  setp.lt.u64 %early, %now, %end;
  @%early bra AGAIN;
  ret;
}

.visible .entry fail(.param .u64 unused) {
  .reg .b64 %text;
  .param .b64 a; .param .b64 b; .param .b32 c; .param .b64 d; .param .b64 e;
  cvta.global.u64 %text, text;
  st.param.b64 [a], %text;
  st.param.b64 [b], %text;
  st.param.b32 [c], 1;
  st.param.b64 [d], %text;
  st.param.b64 [e], 1;
  call.uni __assertfail, (a, b, c, d, e);
  ret;
}
"""


class Card:
    """The first card that this process may see."""

    def __init__(self):
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._device, self._context, self._module = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(self._device), 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), self._device)
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuModuleLoadData", ctypes.byref(self._module), PTX.encode())

    def _call(self, function, *arguments):
        if code := getattr(self._cuda, function)(*arguments):
            text = ctypes.c_char_p()
            self._cuda.cuGetErrorString(code, ctypes.byref(text))
            raise RuntimeError(f"CUDA error: {text.value.decode()}")

    def visible(self):
        count = ctypes.c_int()
        self._call("cuDeviceGetCount", ctypes.byref(count))
        return count.value

    def uuid(self):
        raw = ctypes.create_string_buffer(16)
        self._call("cuDeviceGetUuid", raw, self._device)
        return raw.raw.hex()

    def allocate(self, size):
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size))

    def launch(self, kernel, seconds=0.0):
        function, nanoseconds = ctypes.c_void_p(), ctypes.c_uint64(int(seconds * 1e9))
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(nanoseconds))
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuModuleGetFunction", ctypes.byref(function), self._module, kernel.encode())
        self._call("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)
        self._call("cuCtxSynchronize")
