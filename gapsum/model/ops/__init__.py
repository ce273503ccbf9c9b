"""Operations that the layers are built from: attention, dropout and fused linear layers."""
