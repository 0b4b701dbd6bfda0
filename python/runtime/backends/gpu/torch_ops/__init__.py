"""Steps in plain torch: the stand-ins for the kernels, and the steps that have no kernel."""
