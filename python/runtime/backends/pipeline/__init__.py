"""One model across the processes that `torchrun` starts, each holding a run of its layers."""
