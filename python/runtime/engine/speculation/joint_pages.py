"""A model and its MTP head, as the prefix cache and the disk cache see them."""

from collections.abc import Callable, Sequence

from runtime.graph.backend import HeadBackend, PortablePages
from runtime.graph.weight import Bytes


class JointPages:
    """Implements `PortablePages`: each of the model's pages, then the head's of that number."""

    def __init__(self, model: PortablePages, head: HeadBackend, flush: Callable[[], None]) -> None:
        """`flush` writes the rows that the head owes its pages."""
        self._model, self._head, self.flush = model, head, flush
        self.page_size, self.pools = model.page_size, model.pools
        self.state_count = model.state_count
        self.numerics = f"{model.numerics}; {head.numerics}"
        sizes = list(model.page_bytes)
        for pool, size in enumerate(head.page_bytes):
            sizes[pool] += size
        self.page_bytes: Sequence[int] = sizes

    def copy_page(self, source: int, target: int, pool: int = 0) -> None:
        self._model.copy_page(source, target, pool)
        if pool < len(self.pools):
            self.flush()
            self._head.copy_page(source, target, pool)

    def read_page(self, page: int, out: Bytes, pool: int = 0) -> None:
        size = self._model.page_bytes[pool]
        self._model.read_page(page, out[:size], pool)
        if pool < len(self.pools):
            self._head.read_page(page, out[size:], pool)

    def write_page(self, page: int, data: Bytes, pool: int = 0) -> None:
        size = self._model.page_bytes[pool]
        self._model.write_page(page, data[:size], pool)
        if pool < len(self.pools):
            self.flush()
            self._head.write_page(page, data[size:], pool)
