"""Making an NCCL backend changes variables, while NCCL's own threads may be reading others."""

import ctypes
import os
import threading

from hangless.compat import _nccl

VARIABLE = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_libc = ctypes.CDLL(None)
getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", _libc))  # It releases the GIL.


def entries_at(address):
    entries = ctypes.cast(address, ctypes.POINTER(ctypes.c_char_p))
    return list(iter(iter(entries).__next__, None))


def current_array():
    return ctypes.c_void_p.in_dll(ctypes.pythonapi, "environ").value


def test_only_c_sees_the_change_and_only_meanwhile(monkeypatch):
    monkeypatch.setenv(VARIABLE, "1")
    monkeypatch.setenv(VARIABLE + "_AND_MORE", "2")
    before = dict(os.environ), sorted(entries_at(current_array()))
    with _nccl.environment.disarmed():
        assert getenv(VARIABLE.encode()) == getenv(b"TORCH_NCCL_ENABLE_MONITORING") == b"0"
        assert getenv(VARIABLE.encode() + b"_AND_MORE") == b"2"
        assert _nccl.user_value(VARIABLE) == "1"
    assert (dict(os.environ), sorted(entries_at(current_array()))) == before


def test_an_array_that_another_thread_may_be_reading_never_changes():
    seen = []
    for _ in range(3):
        seen.append((current_array(), entries_at(current_array())))
        with _nccl.environment.disarmed():
            seen.append((current_array(), entries_at(current_array())))
    assert all(entries_at(address) == entries for address, entries in seen)


def test_a_variable_that_another_thread_sets_meanwhile_stays(monkeypatch):
    with _nccl.environment.disarmed():
        thread = threading.Thread(target=monkeypatch.setenv, args=("SET_MEANWHILE", "yes"))
        thread.start()
        thread.join()
    assert getenv(b"SET_MEANWHILE") == b"yes"
