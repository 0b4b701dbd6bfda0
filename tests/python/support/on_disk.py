"""Makes tiny models leave experts on disk, though the interpreter alone outweighs them."""

from runtime.backends.common import readers
from runtime.backends.common.late import guess, room
from runtime.backends.cpu.plan import MemoryPlan


def never_idle(monkeypatch):
    """Only steps load experts."""
    monkeypatch.setattr(readers, "IDLE_SECONDS", 3600)


def hold_only(monkeypatch, share):
    """Every plan has slots for this share of its experts, or for the fewest that can run."""
    from runtime.backends.gpu.plan import HybridPlan

    plan_slots, plan_whole = room.plan_slots, MemoryPlan.__init__

    def few_slots(layers, teams, fits, at_once=1):
        most = share * sum(part.nbytes for layer in layers for part in layer)
        return plan_slots(layers, teams, lambda sizes: sum(sizes) <= most, at_once)

    def plan(self, graph, options):
        plan_whole(self, graph, options)
        if self.expert_layers:
            self._leave_experts_on_disk(options, options.sequence_limit(graph))

    def leave_on_disk(self):
        self.slots = few_slots(self.expert_layers, len(self.host.teams), None)
        return True

    monkeypatch.setattr(guess, "MIN_EXPERT_BYTES", 0)
    monkeypatch.setattr(room, "plan_slots", few_slots)
    monkeypatch.setattr(MemoryPlan, "__init__", plan)
    monkeypatch.setattr(HybridPlan, "_leave_on_disk", leave_on_disk)
