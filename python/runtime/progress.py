"""How long jobs report to whoever shows them."""

from collections.abc import Callable

# Called with a label, the amount done and the total. A job ends with done == total.
Progress = Callable[[str, int, int], None]
