"""The key by which the plugin knows that its pytest run is the one inside a rank."""

import pytest

IN_RANK = pytest.StashKey[bool]()
