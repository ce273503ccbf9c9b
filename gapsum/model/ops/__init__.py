"""The blocks are built from these operations: attention, dropout and fused linear layers."""
