"""The CPUs and memory that this process may use, and how to spread threads over them."""

from runtime.machine.machine import Machine, read_machine
from runtime.machine.teams import Team
from runtime.machine.topology import Node

__all__ = ["Machine", "Node", "Team", "read_machine"]
