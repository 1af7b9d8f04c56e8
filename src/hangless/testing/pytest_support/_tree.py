"""Finds the caller's test in a rank's own pytest session, importing no other test module."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest


@dataclass(frozen=True)
class ItemAddress:
    """The path to a test through pytest's collection tree.

    The node id would not do: plugins rewrite it, and for a file outside the root folder it holds no path.
    """

    folders: tuple[Path, ...]
    file: Path
    module_name: str
    names: tuple[str, ...]  # Of the classes, then the test.


def address_of(item: pytest.Function) -> ItemAddress:
    chain = item.listchain()
    index = next(index for index, node in enumerate(chain) if isinstance(node, pytest.Module))
    folders = tuple(node.path for node in chain[1:index])
    return ItemAddress(
        folders, chain[index].path, item.module.__name__, tuple(n.name for n in chain[index + 1 :])
    )


class CollectionTree:
    """The part of pytest's collection tree that this rank has needed so far.

    Each node is made only once, because fixtures and their cached values belong to node objects.
    """

    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._folders: dict[Path, pytest.Collector] = {}
        self._modules: dict[Path, dict[tuple[str, ...], pytest.Item]] = {}

    def find(self, address: ItemAddress) -> pytest.Item:
        """The test at `address`. Its file is collected the first time."""
        if address.file not in self._modules:
            self._modules[address.file] = self._load(address)
        try:
            return self._modules[address.file][address.names]
        except KeyError:
            raise LookupError(
                f"a rank found no test {'::'.join(address.names)} in {address.file}: "
                "the ids of parameters must be the same in every process"
            ) from None

    def _load(self, address: ItemAddress) -> dict[tuple[str, ...], pytest.Item]:
        """Collect the folders down to a file, then the file. Returns its tests by their names."""
        session = self._session
        parent: pytest.Collector = session
        for path in address.folders:
            if path not in self._folders:
                folder = session.gethookproxy(path.parent).pytest_collect_directory(path=path, parent=parent)
                _collect(folder)  # This loads its conftest.py.
                self._folders[path] = folder
            parent = self._folders[path]
        if address.module_name not in sys.modules:  # Its name need not look like a test module's.
            pytest.register_assert_rewrite(address.module_name)
        hooks = session.gethookproxy(address.file)
        items = _items(hooks.pytest_pycollect_makemodule(module_path=address.file, parent=parent), ())
        # For the marks that it adds. The caller has done the selecting, so the list is a copy.
        session.config.hook.pytest_collection_modifyitems(
            session=session, config=session.config, items=list(items.values())
        )
        return items


def _collect(collector: pytest.Collector) -> list[Any]:
    """The collector's children. Raises RuntimeError if collecting fails."""
    collector.ihook.pytest_collectstart(collector=collector)
    report = collector.ihook.pytest_make_collect_report(collector=collector)
    if not report.passed:
        raise RuntimeError(f"a rank could not collect {collector.name}:\n{report.longreprtext}")
    return list(report.result)


def _items(
    node: pytest.Item | pytest.Collector, names: tuple[str, ...]
) -> dict[tuple[str, ...], pytest.Item]:
    """All tests below `node`, each under `names` followed by its own names."""
    if isinstance(node, pytest.Item):
        node.ihook.pytest_itemcollected(item=node)
        return {names: node}
    found = {}
    for child in _collect(node):
        found.update(_items(child, (*names, child.name)))
    return found
