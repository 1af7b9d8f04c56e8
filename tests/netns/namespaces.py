"""Lets a rank give itself a container's view of processes and files. The rank must have one thread."""

import ctypes
import os
import subprocess

_CLONE_NEWNS = 0x20000
_CLONE_NEWPID = 0x20000000


def _unshare(flag):
    if ctypes.CDLL(None, use_errno=True).unshare(flag):
        raise OSError(ctypes.get_errno(), "cannot make a namespace")


def _mount_privately(*words):
    """Mounts something that only this process and its descendants see."""
    _unshare(_CLONE_NEWNS)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", *words], check=True)


def use_hosts_file(path):
    _mount_privately("--bind", path, "/etc/hosts")


def become_pid_1():
    """Returns in a child that is the first process of a new pid namespace. Its end ends all others there."""
    _unshare(_CLONE_NEWPID)
    if child := os.fork():
        os.waitpid(child, 0)
        os._exit(0)
    _mount_privately("-t", "proc", "proc", "/proc")
