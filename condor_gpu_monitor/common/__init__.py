"""What the node half and the pool half both use."""
