"""An entry of the disk cache gives the page that was written, or none."""

import time

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from runtime.engine.cache.disk_entries import Entries
from support.properties import damaged, examples


@examples(80)
@given(
    key=st.binary(min_size=32, max_size=32), page=st.binary(min_size=1, max_size=99), data=st.data()
)
def test_only_an_intact_entry_is_read(tmp_path, key, page, data):
    entries, found = Entries(tmp_path, 1 << 20), np.zeros(len(page), np.uint8)
    entries.write(key, np.frombuffer(page, np.uint8), time.time_ns())
    assert entries.read(key, found) and found.tobytes() == page

    path = tmp_path / f"{key.hex()}.page"
    whole = path.read_bytes()
    path.write_bytes(content := data.draw(damaged(whole)))
    is_intact = content.startswith(whole)
    assert entries.read(key, found) == path.exists() == is_intact
    path.unlink(missing_ok=True)
