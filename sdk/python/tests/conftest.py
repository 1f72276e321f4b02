import threading
from collections.abc import Iterator

import pytest
from mock_bulwark import MockBulwark


@pytest.fixture
def server(monkeypatch: pytest.MonkeyPatch) -> Iterator[MockBulwark]:
    """Puts the test in a trial."""
    with MockBulwark() as mock:
        threading.Thread(target=mock.serve_forever, args=(0.005,), daemon=True).start()
        monkeypatch.setenv("BULWARK_TOOLS", f"127.0.0.1:{mock.server_port}")
        monkeypatch.delenv("BULWARK_RECORDING", raising=False)
        yield mock
        mock.shutdown()
