import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parent.parent / "docs"))


@pytest.fixture
def blocks(request):
    """The blocks of the manual that the test names in `@covers`."""
    from doc_blocks import find

    return [find(page, phrase) for page, phrase in request.function.covered]
