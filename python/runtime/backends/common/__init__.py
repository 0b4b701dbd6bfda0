"""What the CPU and the hybrid back ends both use: options, packed weights and the pool."""
