"""Chooses the address at which the job's other hosts reach this one. Gloo and the monitor both use it."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterable, Iterator

import psutil
from msgspec import Struct

from hangless.compat._world import Store, TCPStore, innermost_store
from hangless.system._addresses import family_of

_GLOO_VARIABLE = "GLOO_SOCKET_IFNAME"
_NCCL_VARIABLE = "NCCL_SOCKET_IFNAME"
_LOOPBACK = "127.0.0.1"
# Reserved for documentation, so only a default route leads there. Nothing is ever sent to it.
_FAR_ADDRESS = "192.0.2.1"


class AddressHint(Struct, frozen=True, array_like=True):
    """What one host tells the others, for those that cannot choose their address by themselves."""

    network: str
    """Equal for hosts that share one loopback interface."""
    address: str | None
    """Its own address, if it could choose one by itself."""
    store_addresses: tuple[str, ...]
    """What the name of the store's host resolves to there, without loopback."""


class OwnAddress:
    """This host's choice of an address.

    Debian and others resolve a host's own name to 127.0.1.1. The host of the store then finds no address by
    itself, and needs another host's hint.
    """

    def __init__(self, store: Store, network: str) -> None:
        """Raises ValueError if GLOO_SOCKET_IFNAME names no usable interface."""
        self._store_host = _host_of_store(store)
        self._named = _named_by_gloo() or _named_by_nccl()
        """The addresses that a variable confines the choice to. Empty if there is no such limit."""
        store_addresses = _resolve(self._store_host)
        if len(self._named) == 1:
            address: str | None = self._named[0]
        else:
            address = self._first_usable([*_resolve(socket.gethostname()), *_sources_toward(store_addresses)])
        self.hint = AddressHint(network, address, store_addresses)

    def given(self, other: AddressHint) -> str:
        """The address for a host that found none by itself, given another host's hint."""
        others = [*filter(None, [other.address]), *other.store_addresses]
        if address := self._first_usable([*other.store_addresses, *_sources_toward(others)]):
            return address
        if other.network == self.hint.network and not self._named and not _may_be_remote(self._store_host):
            return _LOOPBACK  # The hosts share a machine, so the job need not be open to the network.
        own = [address for addresses in _running_interfaces().values() for address in addresses]
        return self._first_usable([*_sources_toward([_FAR_ADDRESS]), *self._named, *own]) or _LOOPBACK

    def _first_usable(self, addresses: Iterable[str]) -> str | None:
        allowed = (address for address in addresses if not self._named or address in self._named)
        return next((each for each in allowed if not _is_local_only(each) and _can_bind(each)), None)


def _host_of_store(store: Store) -> str:
    """The name by which this rank reaches the job's store, or else MASTER_ADDR."""
    inner = innermost_store(store)
    return str(inner.host) if isinstance(inner, TCPStore) else os.environ.get("MASTER_ADDR", "")


def _may_be_remote(host: str) -> bool:
    """Whether other machines could know this one by that name."""
    try:
        return not _is_local_only(host)
    except ValueError:  # It is a name, and no address.
        return host not in ("", "localhost")


def _named_by_gloo() -> list[str]:
    """The address of the first interface in Gloo's variable. Empty if that is not set."""
    name = os.environ.get(_GLOO_VARIABLE, "").split(",")[0].strip()
    if not name:
        return []
    interfaces = _interfaces()
    if not interfaces.get(name):
        raise ValueError(
            f"hangless: {_GLOO_VARIABLE} is {name!r}, but that is no interface with an address; "
            f"this host has {', '.join(interfaces)}"
        )
    return interfaces[name][:1]


def _named_by_nccl() -> list[str]:
    """The first address of each interface that NCCL's variable selects.

    It is a list of prefixes, or of whole names after "=". A leading "^" selects all other interfaces.
    A value that selects none is ignored: job scripts set it on machines where NCCL never runs, too.
    """
    value = os.environ.get(_NCCL_VARIABLE, "").strip()
    is_exclusion = value.startswith("^")
    value = value.removeprefix("^")
    is_exact = value.startswith("=")
    # NCCL allows a port after each name.
    entries = (entry.partition(":")[0].strip() for entry in value.removeprefix("=").split(","))
    patterns = list(filter(None, entries))
    if not patterns:
        return []

    def matches(name: str, pattern: str) -> bool:
        return name == pattern if is_exact else name.startswith(pattern)

    interfaces = _running_interfaces()
    if is_exclusion:
        choices = [[name for name in interfaces if not any(matches(name, each) for each in patterns)]]
    else:
        choices = [[name for name in interfaces if matches(name, each)] for each in patterns]
    return [interfaces[name][0] for name in next(filter(None, choices), [])]


def _interfaces() -> dict[str, list[str]]:
    """The addresses of each interface, with IPv4 first and without the link-local ones."""
    return {
        name: [
            entry.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for entry in entries
            if entry.family == family and not ipaddress.ip_address(entry.address).is_link_local
        ]
        for name, entries in psutil.net_if_addrs().items()
    }


def _running_interfaces() -> dict[str, list[str]]:
    running = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return {name: addresses for name, addresses in _interfaces().items() if addresses and name in running}


def _resolve(host: str) -> tuple[str, ...]:
    """The addresses of that name which another machine could reach."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM) if host else []
    except (OSError, UnicodeError):
        return ()
    addresses = (str(entry[-1][0]) for entry in found)
    return tuple(address for address in addresses if not _is_local_only(address))


def _sources_toward(addresses: Iterable[str]) -> Iterator[str]:
    """This host's addresses from which the kernel would send to those."""
    for address in addresses:
        with contextlib.suppress(OSError), socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
            probe.connect((address, 1))  # On a UDP socket this only picks a route, and sends nothing.
            yield probe.getsockname()[0]


def _is_local_only(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return parsed.is_loopback or parsed.is_unspecified


def _can_bind(address: str) -> bool:
    with contextlib.suppress(OSError), socket.socket(family_of(address)) as probe:
        probe.bind((address, 0))
        return True
    return False
