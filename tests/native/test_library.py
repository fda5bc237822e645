"""The library as ONNX Runtime's loader sees it."""

import ctypes
import shutil

from ort_trainer import _native


def test_a_runtime_that_is_too_old_gets_an_error(tmp_path):
    """Such a runtime answers NULL when it is asked for a later version of its function table."""

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p)
    def create_status(code, message):
        messages.append(message.decode())
        return status

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_uint32)
    def get_api(version):
        return ctypes.addressof(table) if version <= 16 else None

    messages, status = [], 1234
    table = ctypes.cast(create_status, ctypes.c_void_p)
    # A copy, since the library asks for the table only once.
    register = ctypes.CDLL(shutil.copy(_native.library_path(), tmp_path)).RegisterCustomOps
    register.restype = ctypes.c_void_p
    assert register(None, ctypes.byref(get_api)) == status
    assert messages == ["the native kernels of ort_trainer need ONNX Runtime 1.17 or later"]
